"""The tools of a Model Context Protocol server."""

import json
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any

from agentic_rl.tools.tool import Tool, ToolError

_INVALID_PARAMETERS = -32602  # JSON-RPC's code


@asynccontextmanager
async def mcp_tools(
    server: str | Sequence[str], *, env: Mapping[str, str] | None = None
) -> AsyncIterator[list[Tool]]:
    """`server` is a URL, or a command as a list of words, which `env` adds variables for."""
    try:
        from mcp import Client, StdioServerParameters
    except ImportError as error:
        raise ImportError("MCP servers need `pip install 'mcp>=2'`, on Python 3.11+") from error

    target: Any = server
    if not isinstance(server, str):
        target = StdioServerParameters(command=server[0], args=[*server[1:]], env={**(env or {})})
    stack = AsyncExitStack()
    try:
        yield await _listed(await stack.enter_async_context(Client(target)))
    finally:
        await stack.aclose()  # told of the agent's exception, the client would wrap it in a group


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

    try:
        result = await client.call_tool(name, arguments)
    except MCPError as error:
        if error.code == _INVALID_PARAMETERS:
            raise ToolError(error.message) from error
        raise
    text = _text_of(result)
    # The Python SDK's words for a crash. An error that is meant for the model adds its cause.
    if result.is_error and text == f"Error executing tool {name}":
        raise RuntimeError(f"the MCP server's tool {name} crashed; its log has the cause")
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
