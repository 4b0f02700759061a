"""verifiers' own chat loop, its `null` harness, run in this process.

That harness installs its packages with uv, and then starts a Python for every turn.
"""

import sys
from contextlib import AsyncExitStack
from functools import cache
from types import ModuleType, SimpleNamespace
from typing import Any

from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.harnesses.null.harness import NullHarness, NullHarnessConfig
from verifiers.v1.harnesses.utils.launch import CHAT_PROGRAM_SOURCE
from verifiers.v1.runtimes import ProgramResult

__all__ = ["ChatHarness"]  # verifiers looks for a harness here
_ID = "agentic_rl_chat"


def chat_harness(instead_of: Any) -> Any:
    """Returns this harness's config."""
    sys.modules[_ID] = sys.modules[__name__]
    return NullHarnessConfig(id=_ID, tool_timeout=instead_of.tool_timeout)


@cache
def _program() -> tuple[Any, Any, Any]:
    """Returns the harness's program, whose parts work only as one file, and its two clients."""
    program: Any = ModuleType("verifiers_chat_program")
    sys.modules[program.__name__] = program
    exec(CHAT_PROGRAM_SOURCE, vars(program))
    client = program.AsyncOpenAI(base_url="http://127.0.0.1", api_key="none", timeout=None)
    return program, client, program.httpx.AsyncClient(timeout=None)


class ChatHarness(NullHarness):
    async def setup(self, runtime: Any) -> None:
        """There is nothing to install."""

    async def launch(
        self,
        ctx: Any,
        trace: Any,
        runtime: Any,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        data: Any,
        tool_interception_url: str | None = None,
    ) -> Any:
        program, shared, gate = _program()
        system, prompt = self.resolve_prompt(data)
        messages = [{"role": "system", "content": system}] if system else []
        if isinstance(prompt, str):
            messages.append({"role": "user", "content": prompt})
        else:
            messages += map(message_to_wire, prompt or ())
        timeout = self.config.tool_timeout
        servers = {name: {"url": url, "timeout": timeout} for name, url in mcp_urls.items()}
        flags = SimpleNamespace(
            tool_interception_url=tool_interception_url,
            api_key=secret,
            **dict.fromkeys(("bash", "edit", "search"), False),
        )
        client = shared.with_options(base_url=endpoint, api_key=secret)
        try:
            async with AsyncExitStack() as stack:
                tools, *by_name = await program.connect_mcp({"mcpServers": servers}, stack)
                turns = program.Compactor(client, ctx.model, tools, False, None)
                await program.run_chat_loop(flags, turns, messages, *by_name, gate)
        except (Exception, SystemExit) as error:  # verifiers knows if it has stopped the episode
            return ProgramResult(1, "", repr(error.__cause__ or error))
        return ProgramResult(0, "", "")
