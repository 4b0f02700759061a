"""The kinds of tool in /v1/responses. To the model, each is a function."""

from collections.abc import Iterator
from typing import Annotated, Literal, NamedTuple

from pydantic import ConfigDict

from agentic_rl.core.tool_call import ToolCall
from agentic_rl.gateway.fields import BY_TYPE, Fields, Json
from agentic_rl.gateway.offer import Tool
from agentic_rl.gateway.openai_shared import Function

INPUT, TOOL_SEARCH = "input", "tool_search"
_CALLED_PLAINLY = {"async": False, "allowed_callers": ["direct"]}


def full_name(namespace: str | None, name: str) -> str:
    """With no dot, as most models expect of a name. `functions` is the default namespace."""
    if not namespace or namespace == "functions":
        return name
    return f"{namespace.removesuffix('__')}__{name}"


class Offered(NamedTuple):
    """A function for the model, and what its client calls it."""

    tool: Tool
    item_type: str
    name: str
    namespace: str | None = None

    def item(self, call: ToolCall) -> Json:
        """The output item for a call of it."""
        item = {"type": self.item_type, "call_id": call.id}
        if self.item_type == "tool_search_call":
            return item | {"execution": "client", "arguments": call.arguments}
        item |= {"name": self.name} | ({"namespace": self.namespace} if self.namespace else {})
        if self.item_type == "custom_tool_call":
            return item | {INPUT: call.arguments[INPUT]}
        return item | {"arguments": call.as_json()["function"]["arguments"]}


class _Function(Function):
    INERT = "defer_loading output_schema"
    REFUSED = _CALLED_PLAINLY

    type: Literal["function"]

    def offered(self) -> Iterator[Offered]:
        yield Offered(self.tool(), "function_call", self.name)


class _InputFormat(Fields):
    type: Literal["text", "grammar"]
    syntax: str = ""
    definition: str = ""


class _Custom(Fields):
    """It takes free text, which is the function's one argument."""

    INERT = "defer_loading"
    REFUSED = _CALLED_PLAINLY

    type: Literal["custom"]
    name: str
    description: str | None = None
    format: _InputFormat | None = None

    def offered(self) -> Iterator[Offered]:
        text = {"type": "string", "description": "The tool's whole input, as plain text."}
        if self.format and self.format.type == "grammar":
            grammar = f" It must fit this {self.format.syntax} grammar:\n{self.format.definition}"
            text["description"] += grammar
        parameters = {
            "type": "object",
            "properties": {INPUT: text},
            "required": [INPUT],
            "additionalProperties": False,
        }
        tool = Tool(self.name, self.description, parameters, is_strict=True)
        yield Offered(tool, "custom_tool_call", self.name)


class _Namespace(Fields):
    type: Literal["namespace"]
    name: str
    description: str | None = None
    tools: list[Annotated[_Function | _Custom, BY_TYPE]]

    def offered(self) -> Iterator[Offered]:
        members = (offered for tool in self.tools for offered in tool.offered())
        for place, member in enumerate(members):
            texts = (None if place else self.description, member.tool.description)
            name, description = full_name(self.name, member.name), "\n\n".join(filter(None, texts))
            tool = member.tool._replace(name=name, description=description)
            yield member._replace(tool=tool, namespace=self.name)


class _ToolSearch(Fields):
    type: Literal["tool_search"]
    execution: Literal["client", "server"] = "server"
    description: str | None = None
    parameters: Json | None = None

    def offered(self) -> Iterator[Offered]:
        """A server has nothing to search for, as deferred tools are shown like any other."""
        if self.execution == "client":
            tool = Tool(TOOL_SEARCH, self.description, self.parameters)
            yield Offered(tool, "tool_search_call", TOOL_SEARCH)


class _WebSearch(Fields):
    """Codex always lists it. The provider would run it, so the model is not offered it."""

    IS_OPEN = True
    model_config = ConfigDict(extra="allow")

    type: Literal["web_search"]

    def offered(self) -> Iterator[Offered]:
        return iter(())


AnyTool = Annotated[_Function | _Custom | _Namespace | _ToolSearch | _WebSearch, BY_TYPE]
