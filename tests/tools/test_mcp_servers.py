import asyncio
import sys

import pytest

from agentic_rl import use_tools
from agentic_rl.testing import ScriptedModel
from agentic_rl.tools import mcp_tools

pytest.importorskip("mcp")
SERVER = """
from mcp.server import MCPServer
server = MCPServer("sums")
@server.tool()
def add(a: int, b: int) -> int:
    "Add two numbers."
    return a + b
server.run()
"""


def test_a_real_servers_tools_and_errors_reach_the_model():
    async def agent(task, chat):
        async with mcp_tools([sys.executable, "-c", SERVER]) as tools:
            await use_tools(chat, [{"role": "user", "content": "hi"}], tools)
            raise KeyError("the agent's own")

    model = ScriptedModel(['<add>{"a": 2}</add>', '<add>{"a": 2, "b": 3}</add>', "5"])
    assert asyncio.run(model.run(agent, {})).failure.cause == "KeyError"
    for seen in ("Add two numbers.", "Result: Error:", "Result: 5"):
        assert seen in model.prompts[-1]
