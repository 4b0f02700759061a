"""The tools of a call, in the one form that the model is shown, whatever their API and kind."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from jsonschema import SchemaError
from jsonschema.exceptions import best_match
from jsonschema.validators import validator_for
from referencing import Registry
from referencing.exceptions import Unresolvable

from agentic_rl.core.tool_call import ToolCall, ToolSchema, tool_schema
from agentic_rl.gateway.fields import Json


class Tool(NamedTuple):
    name: str
    description: str | None
    parameters: Json | None
    is_strict: bool | None = False  # the client gets no call whose arguments do not fit

    @property
    def schema(self) -> ToolSchema:
        parameters = self.parameters or {"type": "object", "properties": {}}
        return tool_schema(self.name, self.description or "", parameters)


@dataclass(frozen=True)
class Offer:
    tools: tuple[Tool, ...] = ()
    must_call: tuple[str, ...] = ()  # as in `CallOptions`

    @classmethod
    def of(cls, tools: list[Tool], mode: str, among: list[str] | None = None) -> "Offer":
        """`mode` is auto, none or required. `among` names the only tools that may be called."""
        names = [tool.name for tool in tools]
        if unknown := [name for name in among or () if name not in names]:
            raise ValueError(f"tool_choice names {unknown[0]!r:.80}, which is not among the tools")
        allowed = names if among is None else among
        if mode != "required":
            return cls(tuple(tool for tool in tools if mode == "auto" and tool.name in allowed))
        if not allowed:
            raise ValueError("tool_choice requires a call, and there is no tool")
        return cls(tuple(tools), tuple(dict.fromkeys(allowed)))

    @cached_property
    def schemas(self) -> list[ToolSchema]:
        return [tool.schema for tool in self.tools]

    def checked(self, call: ToolCall) -> ToolCall:
        """The call, with an error if its tool is strict and its arguments do not fit."""
        strict = (t.parameters for t in self.tools if t.name == call.name and t.is_strict)
        if call.error or not (schema := next(strict, None)):
            return call
        try:
            (kind := validator_for(schema)).check_schema(schema)
            # The default registry would fetch a reference that is a URL.
            misfit = best_match(kind(schema, registry=Registry()).iter_errors(call.arguments))
        except (SchemaError, Unresolvable, RecursionError) as error:
            problem = f"the parameters of the strict tool {call.name} are no usable schema"
            raise ValueError(f"{problem}: {error!s:.200}") from None
        if not misfit:
            return call
        return replace(call, error=f"at {misfit.json_path} in the arguments, {misfit.message:.300}")
