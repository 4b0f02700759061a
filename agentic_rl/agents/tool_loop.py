"""Letting the model use tools until it answers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from agentic_rl.agents.chat import Chat
from agentic_rl.agents.dialogue import Reply
from agentic_rl.core.episode import Message
from agentic_rl.core.tool_call import ToolCall
from agentic_rl.tools.tool import Tool, ToolError, as_tool


@dataclass
class ToolRun:
    messages: list[Message]  # the whole conversation
    reply: Reply  # the last one; it has tool calls only if the turns ran out
    calls: int = 0
    errors: int = 0  # calls that were answered with one

    @property
    def answer(self) -> str | None:
        """The final text, or None if the model was cut off or was still calling tools."""
        is_final = self.reply.finish_reason == "stop" and not self.reply.tool_calls
        return self.reply.text if is_final else None


async def use_tools(
    chat: Chat,
    messages: Sequence[Message],
    tools: Sequence[Tool | Callable[..., Any]],
    *,
    max_turns: int = 8,
    max_calls: int | None = None,
) -> ToolRun:
    """Let the model call tools until it answers, or its turns run out.

    A malformed call or a `ToolError` goes back to the model. Any other error is raised.
    """
    by_name = {tool.name: tool for tool in map(as_tool, tools)}
    if len(by_name) < len(tools):
        raise ValueError(f"two tools have the same name, among {', '.join(by_name)}")
    if max_turns < 1:
        raise ValueError(f"max_turns must be at least 1, not {max_turns}")
    run = ToolRun(list(messages), Reply("", "length"))
    for turns_left in reversed(range(max_turns)):
        run.reply = await chat.complete(run.messages, tools=list(by_name.values()))
        run.messages.append(run.reply.message)
        if not run.reply.tool_calls or not turns_left:
            break
        for call in run.reply.tool_calls:  # in order, as one may depend on the last
            run.calls += 1
            is_one_too_many = max_calls is not None and run.calls > max_calls
            try:
                content = await _carry_out(call, by_name, is_one_too_many)
            except ToolError as error:
                run.errors += 1
                content = f"Error: {error}"
            run.messages.append(call.result(content))
    return run


async def _carry_out(call: ToolCall, tools: dict[str, Tool], is_one_too_many: bool) -> str:
    if is_one_too_many:
        raise ToolError("no tool calls are left; give your answer")
    if call.error:
        raise ToolError(call.error)
    return await tools[call.name].run(call.arguments)
