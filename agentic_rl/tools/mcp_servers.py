"""The tools of a Model Context Protocol server."""

import asyncio
import json
import re
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from functools import partial
from typing import Any

from agentic_rl.runtime.service_calls import noted_outage
from agentic_rl.tools.tool import Tool, ToolError

_INVALID_PARAMETERS = -32602  # JSON-RPC's code
# The protocol marks a crash like an error for the model, so only the wording tells them apart.
_CRASH = re.compile(
    r"(Error executing tool \S+: )*Error executing tool [^\s:]+\Z"  # Python's SDK: with no cause
    r"|Error calling tool '"  # FastMCP
    r"|MCP error -32(603|000|001):"  # TypeScript's SDK: internal, connection closed, timed out
)


@asynccontextmanager
async def mcp_tools(
    server: str | Sequence[str], *, env: Mapping[str, str] | None = None, timeout_s: float = 300.0
) -> AsyncIterator[list[Tool]]:
    """`server` is a URL, or a command as a list of words, which `env` adds variables for.

    A crash, a lost connection or an unanswered call fails the episode, even if it is caught.
    """
    try:
        from mcp import Client, StdioServerParameters
    except ImportError as error:
        raise ImportError("MCP servers need `pip install 'mcp>=2'`, on Python 3.11+") from error

    target: Any = server
    if not isinstance(server, str):
        target = StdioServerParameters(command=server[0], args=[*server[1:]], env={**(env or {})})
    stack = AsyncExitStack()
    try:
        with _noting_outages():
            client = await stack.enter_async_context(Client(target, read_timeout_seconds=timeout_s))
            tools = await _listed(client)
        yield tools
    finally:
        await stack.aclose()  # told of the agent's exception, the client would wrap it in a group


@contextmanager
def _noting_outages() -> Iterator[None]:
    try:
        yield
    except ToolError:
        raise
    except asyncio.CancelledError:  # as by the agent's own `wait_for`
        noted_outage(TimeoutError("the agent gave up waiting for the MCP server"))
        raise
    except Exception as error:
        noted_outage(error)
        raise


async def _listed(client: Any) -> list[Tool]:
    page = await client.list_tools()
    found = list(page.tools)
    while page.next_cursor:
        page = await client.list_tools(cursor=page.next_cursor)
        found += page.tools
    return [
        Tool(
            tool.name, tool.description or "", tool.input_schema, partial(_call, client, tool.name)
        )
        for tool in found
    ]


async def _call(client: Any, name: str, arguments: dict[str, Any]) -> str:
    from mcp import MCPError

    with _noting_outages():
        try:
            result = await client.call_tool(name, arguments)
        except MCPError as error:
            if error.code == _INVALID_PARAMETERS:
                raise ToolError(error.message) from error
            raise
        text = _text_of(result)
        if result.is_error and _CRASH.match(text):
            raise RuntimeError(f"the MCP server's tool {name} crashed, see its log: {text:.300}")
    if result.is_error:
        raise ToolError(text)
    return text


def _text_of(result: Any) -> str:
    """The result's blocks, then its structured content unless a text block stands for that."""
    lines = list(map(_block_text, result.content))
    has_text = any(block.type == "text" and block.text.strip() for block in result.content)
    if result.structured_content is not None and not has_text:
        lines.append(json.dumps(result.structured_content, ensure_ascii=False))
    return "\n".join(filter(None, lines))


def _block_text(block: Any) -> str:
    if block.type == "resource_link":
        return f"[{block.name}: {block.uri}]"
    source = getattr(block, "resource", block)
    return getattr(source, "text", f"[{block.type}, which cannot be shown]")
