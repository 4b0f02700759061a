import asyncio
import sys
from contextlib import suppress

import pytest

from agentic_rl import use_tools
from agentic_rl.testing import ScriptedModel
from agentic_rl.tools import ToolError, mcp_tools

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
STRUCTURED = """
from mcp.server import MCPServer
from mcp.types import CallToolResult
server = MCPServer("echo")
@server.tool()
def echo(result: dict) -> CallToolResult:
    return CallToolResult.model_validate(result)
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


@pytest.mark.slow
def test_structured_content_reaches_the_model_and_a_crash_does_not():
    link = {"type": "resource_link", "name": "menu", "uri": "file:///menu"}
    shown = [
        ([], '{"price": 7}'),
        ([{"type": "text", "text": ""}], '{"price": 7}'),
        ([{"type": "text", "text": "It costs 7."}], "It costs 7."),
        ([link], '[menu: file:///menu]\n{"price": 7}'),
    ]

    async def run():
        async with mcp_tools([sys.executable, "-c", STRUCTURED]) as [echo]:
            for blocks, text in shown:
                result = {"content": blocks, "structuredContent": {"price": 7}}
                assert await echo.run({"result": result}) == text
            with pytest.raises(ToolError, match='"price": 7'):
                await echo.run({"result": result | {"isError": True}})
            for words in ("Error calling tool 'echo': refused", "MCP error -32603: fetch failed"):
                crash = {"content": [{"type": "text", "text": words}], "isError": True}
                with pytest.raises(RuntimeError, match="echo crashed"):
                    await echo.run({"result": crash})
            with pytest.raises(RuntimeError, match="echo crashed"):  # an outage, not a result
                await echo.run({"result": {"content": 7}})

    asyncio.run(run())


FAULTY = """
import asyncio, os
from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
server = MCPServer("faulty")
@server.tool()
async def fault(kind: str) -> str:
    if kind == "mistake":
        raise ToolError("no such city")
    if kind == "exit":
        os._exit(1)
    await asyncio.sleep(600 if kind == "hang" else 0)
    raise ConnectionError
server.run()
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "options", "patience_s", "cause"),
    [
        ("mistake", {}, None, None),
        ("crash", {}, None, "RuntimeError"),
        ("exit", {}, None, "ConnectionClosedError"),
        ("hang", {"timeout_s": 3}, None, "RequestTimeoutError"),
        ("hang", {}, 0.1, "TimeoutError"),
    ],
)
def test_an_outage_is_no_reward_even_if_the_agent_swallows_it(kind, options, patience_s, cause):
    async def agent(task, chat):
        await chat.complete([{"role": "user", "content": "hi"}])
        with suppress(Exception):
            async with mcp_tools([sys.executable, "-c", FAULTY], **options) as [fault]:
                await asyncio.wait_for(fault.run({"kind": kind}), patience_s)
        return 0.0

    failure = asyncio.run(ScriptedModel("hello").run(agent, {})).failure
    assert (failure and failure.cause) == cause


@pytest.mark.slow
def test_a_server_that_does_not_start_is_an_outage_too():
    async def agent(task, chat):
        await chat.complete([{"role": "user", "content": "hi"}])
        with suppress(Exception):
            async with mcp_tools([sys.executable, "-c", ""]):
                pass
        return 0.0

    assert asyncio.run(ScriptedModel("hello").run(agent, {})).status == "failed"
