"""What all tool formats share: preparing a conversation for its template, and reading a reply."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from agentic_rl.core.episode import Message
from agentic_rl.core.tool_call import ToolCall, ToolSchema, functions_of

Escape = Callable[[Any], Any]  # `TextCodec.escape`
Functions = dict[str, dict[str, Any]]  # the tools' schemas, by name
Prompt = tuple[list[Message], list[ToolSchema]]

# Where the template knows no thought, a prompt may still ask for one, as Search-R1's does.
_THOUGHTS = re.compile(r"(?:\s*<think>.*?(?:</think>|(?P<unfinished>\Z)))*", re.DOTALL)


@dataclass(frozen=True)
class ToolFormat(ABC):
    """One spelling of tool calls. The fields say what the chat template needs to write them."""

    name: ClassVar[str]  # in `model.tool_format`
    ends: ClassVar[tuple[str, ...]] = ()  # tokens that end only a reply with calls
    markers: ClassVar[tuple[str, ...]] = ()  # outside a call, one of these shows a broken call
    starts: ClassVar[tuple[str, ...]] = ()  # a call may begin with any of these
    has_own_headers: ClassVar[bool] = False  # a call stands in place of an answer's header
    has_closing_tag: ClassVar[bool] = True  # or a call ends with its JSON

    arguments_as_text: bool = False
    one_call_a_turn: bool = False

    def prompt(self, messages: list[Message], tools: list[ToolSchema], escape: Escape) -> Prompt:
        """The messages and tools to give the chat template. They are still to be escaped."""
        prepared: list[Message] = []
        for message, results in _with_results(messages):
            calls = calls_in(message)
            if self.one_call_a_turn and len(calls) > 1:
                prepared += self._in_turns(message, calls, results)
            else:
                prepared += [self.with_calls(message, calls), *results]
        return prepared, tools

    def with_calls(self, message: Message, calls: list[ToolCall]) -> Message:
        """The message, with these calls in the form from which the template writes them."""
        if not calls:
            return without_calls(message)
        spelled = [call.as_json() for call in calls]
        if not self.arguments_as_text:
            for entry, call in zip(spelled, calls, strict=True):
                entry["function"]["arguments"] = call.arguments
        return message | {"content": message.get("content") or "", "tool_calls": spelled}

    @property
    def has_parallel_calls(self) -> bool:
        return not self.one_call_a_turn

    def signs_of_calls(self, tools: list[ToolSchema]) -> tuple[str, ...]:
        """The strings before which an answer is surely text."""
        return self.starts + self.markers

    def other_heads(self, name: str) -> list[str]:
        """What the model writes before a call's arguments, if not what its template does."""
        return []

    def bare_parameter(self, function: dict[str, Any]) -> str | None:
        """The parameter whose text is written in place of the arguments, if there is one."""
        return None

    def stops(self, tools: list[ToolSchema]) -> tuple[str, ...]:
        """The strings at which sampling must stop."""
        return ()

    def parse(self, answer: str, tools: list[ToolSchema], id: str) -> tuple[str, list[ToolCall]]:
        """The answer without its calls, and the calls. A malformed one has an `error`."""
        thoughts = _THOUGHTS.match(answer)
        assert thoughts
        if thoughts["unfinished"] is not None:
            return answer, self.calls_in_thought(answer, tools, id)
        functions = functions_of(tools)
        text, calls = self._split(answer[thoughts.end() :], functions)
        if stray := next((marker for marker in self.markers if marker in text), None):
            # It may be the rest of a value that was taken to end early, so no call is safe to run.
            error = f"{stray} stands outside a call"
            calls = [replace(c, error=c.error or error) for c in calls] or [malformed(error)]
        calls = [
            replace(call, id="_".join(filter(None, (id, str(n), call.id)))).among(functions)
            for n, call in enumerate(calls)
        ]
        return ((thoughts[0] + text).strip() if calls else answer), calls

    def calls_in_thought(self, text: str, tools: list[ToolSchema], id: str) -> list[ToolCall]:
        """A malformed call if one of the `stops` cut this unfinished thought short, or none."""
        error = "end your reasoning with </think> before you write a tool's tag"
        is_cut = any(stop in text for stop in self.stops(tools))  # its last token may run past it
        return [ToolCall(f"{id}_0", "", {}, error)] if is_cut else []

    @abstractmethod
    def _split(self, text: str, functions: Functions) -> tuple[str, list[ToolCall]]:
        """The text outside the calls, and the calls, in time linear in the text."""

    def _in_turns(
        self, message: Message, calls: list[ToolCall], results: list[Message]
    ) -> Iterator[Message]:
        """Parallel calls as a turn for each, followed by its result."""
        if len(results) != len(calls):
            raise ValueError(
                f"the chat template writes one tool call a turn, and a message has {len(calls)} "
                f"calls with {len(results)} results"
            )
        for n, (call, result) in enumerate(zip(calls, results, strict=True)):
            yield self.with_calls({"role": "assistant"} if n else message, [call])
            yield result


def malformed(error: str, name: str = "") -> ToolCall:
    """A call that cannot be carried out. The model is shown `error`."""
    return ToolCall("", name, {}, error)


def calls_in(message: Message) -> list[ToolCall]:
    """The calls of an earlier message, none of which may lose its arguments."""
    calls = ToolCall.all_in(message)
    if broken := next((call for call in calls if call.error), None):
        raise ValueError(f"in an earlier call of {broken.name}, {broken.error}")
    return calls


def without_calls(message: Message) -> Message:
    """The message without the key `tool_calls`, whose mere presence some templates test."""
    return {key: value for key, value in message.items() if key != "tool_calls"}


def with_every_field(tools: list[ToolSchema]) -> list[ToolSchema]:
    """The tools, for templates that fail without a wrapper, a description or parameters."""
    empty = {"description": "", "parameters": {"type": "object", "properties": {}}}
    return [
        {"type": "function", "function": f | {k: v for k, v in empty.items() if not f.get(k)}}
        for f in functions_of(tools).values()
    ]


def _with_results(messages: list[Message]) -> list[tuple[Message, list[Message]]]:
    """Each message, with the tool results that follow it."""
    turns: list[tuple[Message, list[Message]]] = []
    for message in messages:
        if message["role"] == "tool" and turns:
            turns[-1][1].append(message)
        else:
            turns.append((message, []))
    return turns
