"""Giving an API back what it put on its own messages, such as a thought or its signature.

Thinking models refuse a conversation without these, and agents and their frameworks drop them. So
they are kept here, out of the agent's sight, and a message is known by its tool calls or its text.
"""

from collections.abc import Hashable, Iterator
from typing import Any

from agentic_rl.agents.messages import THOUGHT_KEYS
from agentic_rl.core.episode import Message
from agentic_rl.core.memo import fingerprint
from agentic_rl.core.tool_call import ToolCall
from agentic_rl.services.completion import Call, ReturnedMessage

# Fields that the agent's own message gives, or that an API returns but does not take.
_NOT_STATE = {"role", "content", "refusal", "tool_calls", "function_call", "annotations", "audio"}
_NOT_CALL_STATE = {"id", "type", "function", "index"}


class History:
    """The messages that an API has returned in one episode."""

    def __init__(self) -> None:
        self._known: dict[Hashable, ReturnedMessage] = {}
        self._thought_key = "reasoning_content"  # an API takes a thought back only as it gave it

    def add(self, returned: ReturnedMessage, as_given: Message, place: int) -> None:
        """`as_given` is what the agent got, and `place` the number of messages before it."""
        self._known |= dict.fromkeys(_keys(as_given, place), returned)
        if returned.reasoning and not returned.reasoning_content:
            self._thought_key = "reasoning"

    def as_sent(self, messages: list[Message]) -> list[Message]:
        return [
            self._restored(message, place) if message["role"] == "assistant" else message
            for place, message in enumerate(messages)
        ]

    def _restored(self, message: Message, place: int) -> Message:
        sent = {self._thought_key if k == "reasoning_content" else k: v for k, v in message.items()}
        if not (returned := next(filter(None, map(self._known.get, _keys(message, place))), None)):
            return sent
        state = _state(returned, _NOT_STATE)
        if message.get("reasoning_content", returned.thought) != returned.thought:  # it was edited
            state = {key: value for key, value in state.items() if key not in THOUGHT_KEYS}
        elif inline := returned.inline_thought:
            sent.pop(self._thought_key, None)
            head = inline.string.removesuffix(returned.text)
            state["content"] = head + str(message["content"])
        if calls := message.get("tool_calls"):
            sent["tool_calls"] = list(_signed(calls, returned.tool_calls or []))
        return sent | state


def _keys(message: Message, place: int) -> Iterator[Hashable]:
    """Ways to know a message, from the surest. Equal replies can have different thoughts."""
    calls = ToolCall.all_in(message)
    thought = fingerprint(message.get("reasoning_content"))
    whole = [fingerprint([call.name, call.arguments, call.id]) for call in calls]
    without_id = [fingerprint([call.name, call.arguments]) for call in calls]
    by_id = [(call.name, call.id) for call in calls if call.id]
    text = fingerprint(str(message["content"]).strip())
    for mark in [*whole, *without_id, *by_id] or [text]:
        yield from ((mark, place, thought), (mark, place), mark)


def _signed(calls: list[dict[str, Any]], returned: list[Call]) -> Iterator[dict[str, Any]]:
    """Each call with the state of the returned call that it is most like."""
    left = list(returned)
    for call in calls:
        alike = [other for other in left if other.function.name == call["function"]["name"]]
        if not alike:
            yield call
            continue
        original = next((other for other in alike if other.id == call.get("id")), alike[0])
        left.remove(original)
        yield call | _state(original, _NOT_CALL_STATE)


def _state(part: ReturnedMessage | Call, without: set[str]) -> dict[str, Any]:
    return {key: value for key, value in part if key not in without and value not in (None, [])}
