"""What a tool is, and how a typed function becomes one."""

import asyncio
import functools
import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, get_type_hints

import docstring_parser
from pydantic import BaseModel, ConfigDict, ValidationError, create_model
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import to_json

from agentic_rl.core.tool_call import ToolSchema, tool_schema


class ToolError(Exception):
    """The model's own mistake. It is shown the message, and the episode goes on."""


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: dict[str, Any]  # a JSON schema
    run: Callable[[dict[str, Any]], Awaitable[str]]

    @property
    def schema(self) -> ToolSchema:
        return tool_schema(self.name, self.description, self.parameters)


def as_tool(function: Tool | Callable[..., Any]) -> Tool:
    """A function as a tool. Its annotations check each call, and its docstring describes it."""
    if isinstance(function, Tool):
        return function
    if not inspect.isroutine(function):
        raise TypeError(f"a tool must be a function or a Tool, not {function!r:.80}")
    description, arguments, schema = _interface(function)

    async def run(given: dict[str, Any]) -> str:
        try:
            checked = arguments.model_validate(given)
        except ValidationError as error:
            problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            raise ToolError("; ".join(problems)) from error
        values = {name.removeprefix(_FIELD): value for name, value in checked}
        result = await call_off_loop(function, **values)
        return result if isinstance(result, str) else to_json(result, fallback=str).decode()

    return Tool(function.__name__, description, schema, run)


async def call_off_loop(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Awaits a function, or else runs it in a thread, as all episodes share the event loop."""
    if inspect.iscoroutinefunction(function):
        return await function(*args, **kwargs)
    result = await asyncio.to_thread(function, *args, **kwargs)
    return await result if inspect.isawaitable(result) else result


_FIELD = "argument_"  # so that a parameter called `json` or `schema` hides nothing of pydantic's


class _WithoutTitles(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


@functools.lru_cache(maxsize=256)
def _interface(function: Callable[..., Any]) -> tuple[str, type[BaseModel], dict[str, Any]]:
    doc = docstring_parser.parse(inspect.getdoc(function) or "")
    meanings = {parameter.arg_name: parameter.description for parameter in doc.params}
    hints, fields = get_type_hints(function, include_extras=True), dict[str, Any]()
    for name, parameter in inspect.signature(function).parameters.items():
        is_named = parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
        if name not in hints or not is_named:
            raise TypeError(f"{name} of the tool {function.__name__} must be named and annotated")
        default = ... if parameter.default is parameter.empty else parameter.default
        fields[_FIELD + name] = (hints[name], default)
    config = ConfigDict(extra="forbid", alias_generator=lambda name: name.removeprefix(_FIELD))
    arguments = create_model(function.__name__, __config__=config, **fields)
    schema = arguments.model_json_schema(schema_generator=_WithoutTitles)
    del schema["title"], schema["additionalProperties"]
    for name in meanings.keys() & schema["properties"].keys():
        schema["properties"][name].setdefault("description", meanings[name])
    return (doc.description or "").strip(), arguments, schema
