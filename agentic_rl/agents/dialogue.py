"""One episode's calls to a model, wherever that model is."""

from dataclasses import dataclass
from typing import Protocol

from agentic_rl.agents.recording import Recording
from agentic_rl.core.episode import Message
from agentic_rl.core.sampling import FinishReason, SamplingSettings
from agentic_rl.core.tool_call import ToolCall, ToolSchema


class ContextFullError(Exception):
    """The conversation leaves the model no room to reply."""


class RefusedCallError(Exception):
    """An API will not take this call, though it may take others."""


class ApiDownError(Exception):
    """An API failed at every attempt."""


@dataclass(frozen=True)
class Reply:
    text: str  # the answer, without the thought and the tool calls
    finish_reason: FinishReason  # "length" if it was cut off
    tool_calls: tuple[ToolCall, ...] = ()
    reasoning: str = ""  # the thought, where the model's chat template knows one
    raw_text: str = ""  # all of it, as the model wrote it

    @property
    def message(self) -> Message:
        """The assistant message to append to the conversation."""
        message: Message = {"role": "assistant", "content": self.text}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.tool_calls:
            message["tool_calls"] = [call.as_json() for call in self.tool_calls]
        return message


@dataclass(frozen=True)
class Exchange:
    """A reply, with what the gateway and other callers need to know beside it."""

    reply: Reply
    answer: str  # with its tool calls as the model wrote them
    turn: int  # in the recording
    prompt_tokens: int
    sampled_tokens: int
    prefill: str = ""  # the start of `answer` that the caller gave


class Dialogue(Protocol):
    recording: Recording

    async def reply(
        self, messages: list[Message], tools: list[ToolSchema], settings: SamplingSettings
    ) -> Exchange:
        """A last message of the assistant's is a prefill: the reply begins with it."""
        ...

    async def continuation(self, prompt: str, settings: SamplingSettings) -> Exchange:
        """For a caller that applies the template itself."""
        ...


class ChatModel(Protocol):
    """A model that agents can talk to: the policy, or one behind an API."""

    def dialogue(self, seed: int, group: int) -> Dialogue: ...
