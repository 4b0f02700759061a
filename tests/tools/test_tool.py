import asyncio
from typing import Literal

import pytest
from pydantic import BaseModel

from agentic_rl.tools.tool import ToolError, as_tool


class Point(BaseModel):
    x: int


async def move(to: Point, json: Literal["fast", "slow"] = "slow") -> dict:
    """Move the robot.

    Args:
        to: Where it goes.
    """
    return {"x": to.x, "pace": json}


def test_a_typed_function_gives_the_schema_and_checks_each_call():
    tool = as_tool(move)
    properties = tool.parameters["properties"]
    assert (tool.name, tool.description) == ("move", "Move the robot.")
    assert tool.parameters["required"] == ["to"]
    assert properties["to"]["description"] == "Where it goes."
    assert properties["json"] == {"default": "slow", "enum": ["fast", "slow"], "type": "string"}
    assert asyncio.run(tool.run({"to": {"x": "3"}})) == '{"x":3,"pace":"slow"}'
    with pytest.raises(ToolError, match=r"to\.x: Field required; extra: Extra inputs"):
        asyncio.run(tool.run({"to": {}, "extra": 1}))


def test_an_untyped_function_is_refused():
    with pytest.raises(TypeError, match="x of the tool <lambda> must be named and annotated"):
        as_tool(lambda x: x)
