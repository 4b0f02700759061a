"""`Chat`: an agent speaks in messages, and the episode keeps the exact tokens."""

import copy
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from agentic_rl.agents.policy import Policy
from agentic_rl.core.episode import Message, Turn
from agentic_rl.core.sampling import FinishReason, Sample, SampleRequest, SamplingSettings
from agentic_rl.core.seeds import derive_seed

# Enough for a loop over turns to run out, and so be graded; an endless loop gets an error.
_MAX_EMPTY_REPLIES = 100


class ContextFullError(Exception):
    """The conversation leaves the model no room to reply."""


@dataclass(frozen=True)
class Reply:
    text: str
    finish_reason: FinishReason  # "length" if it was cut off

    @property
    def message(self) -> Message:
        """The assistant message to append to the conversation."""
        return {"role": "assistant", "content": self.text}


@dataclass(frozen=True)
class _Branch:
    """The conversation up to the end of a turn, as text and as the ids that the model saw."""

    turn: int | None
    text: str
    ids: list[int]


class Recording:
    """What happened in a `Chat`. The agent never sees it."""

    def __init__(self) -> None:
        self.turns: list[Turn] = []
        self.messages: list[Message] = []  # of the latest call, with its reply
        self.ran_out_of_context = False
        self.sampler_error: Exception | None = None


class Chat:
    """One episode's access to the model."""

    def __init__(
        self,
        policy: Policy,
        settings: SamplingSettings,
        seed: int,
        group: int,
        recording: Recording,
    ) -> None:
        self._policy = policy
        self._settings = settings
        self._seeds = (derive_seed(seed, call) for call in itertools.count())
        self._group = group
        self._recording = recording
        self._branches = [_Branch(None, "", [])]
        self._own_replies: dict[str, str] = {}  # text -> escaped form
        self._overflows = 0

    async def complete(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Any] | None = None,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        stop: str | Sequence[str] = (),
    ) -> Reply:
        """Sample the assistant's reply to the whole conversation so far.

        The reply keeps the `stop` string that ended it. When a conversation outgrows the context,
        the reply is empty, with finish reason "length".
        """
        settings = self._settings_for(max_new_tokens, temperature, stop)
        history = copy.deepcopy(_checked(messages))
        text = self._render(history, tools)
        branch = self._longest_branch_within(text)
        context_ids = self._policy.codec.encode(
            text[len(branch.text) :], continues=bool(branch.ids)
        )
        prompt_ids = branch.ids + context_ids
        if len(prompt_ids) >= self._policy.context_tokens:
            return self._overflow(len(prompt_ids))
        sample = await self._sample(prompt_ids, settings)
        decoded = self._policy.codec.decode_reply(sample.ids)
        self._own_replies[decoded.text] = decoded.escaped
        reply = Reply(decoded.text, sample.finish_reason)
        turns = self._recording.turns
        text += decoded.escaped + decoded.ending
        self._branches.append(_Branch(len(turns), text, prompt_ids + sample.ids))
        turns.append(Turn.of(sample, branch.turn, context_ids, settings, reply.message))
        self._recording.messages = [*history, reply.message]
        return reply

    async def _sample(self, prompt_ids: list[int], settings: SamplingSettings) -> Sample:
        request = SampleRequest(prompt_ids, settings, next(self._seeds), self._group)
        try:
            return await self._policy.sampler.sample(request)
        except Exception as error:
            self._recording.sampler_error = error  # the episode fails even if the agent goes on
            raise

    def _settings_for(
        self, max_new_tokens: int | None, temperature: float | None, stop: str | Sequence[str]
    ) -> SamplingSettings:
        settings = replace(self._settings, stop=(stop,) if isinstance(stop, str) else tuple(stop))
        if max_new_tokens is not None:
            settings = replace(settings, max_new_tokens=max_new_tokens)
        return settings if temperature is None else replace(settings, temperature=temperature)

    def _render(self, messages: list[Message], tools: Sequence[Any] | None) -> str:
        escaped = list(map(self._escape, messages))
        text = self._policy.codec.render(escaped, tools)
        if tools and text == self._policy.codec.render(escaped, None):
            raise ValueError(
                "this model's chat template ignores `tools`; describe them in the system message"
            )
        return text

    def _escape(self, message: Message) -> Message:
        escaped, content = self._policy.codec.escape(message), message.get("content")
        if message["role"] == "assistant" and isinstance(content, str):
            escaped["content"] = self._own_replies.get(content, escaped["content"])
        return escaped

    def _longest_branch_within(self, text: str) -> _Branch:
        """The turn that `text` continues.

        Comparing rendered text covers every template alike. If the template or the agent has
        rewritten a reply, its branch no longer matches, and the next turn forks before it.
        """
        within = (b for b in self._branches if len(b.text) < len(text) and text.startswith(b.text))
        return max(within, key=lambda branch: len(branch.text))

    def _overflow(self, length: int) -> Reply:
        self._overflows += 1
        if self._overflows > _MAX_EMPTY_REPLIES or not self._recording.turns:
            raise ContextFullError(
                f"the prompt has {length} tokens, and the context holds "
                f"{self._policy.context_tokens} (rollout.max_context_tokens)"
            )
        self._recording.ran_out_of_context = True
        return Reply("", "length")


def _checked(messages: Sequence[Message]) -> list[Message]:
    if not isinstance(messages, list | tuple) or not messages:
        raise TypeError(f"chat.complete needs a non-empty list of messages, not {messages!r:.80}")
    for index, message in enumerate(messages):
        if not isinstance(message, dict) or "role" not in message:
            raise TypeError(
                f"messages[{index}] must be a dict with a role, such as reply.message, "
                f"not {message!r:.80}"
            )
    return list(messages)
