"""The model as agents reach it: they speak in messages, and the episode keeps the exact tokens."""

import copy
import itertools
import json
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from agentic_rl.agents.branches import Branches, Prompt
from agentic_rl.agents.dialogue import ContextFullError, Exchange, Reply
from agentic_rl.agents.pictures import Vision, has_images
from agentic_rl.agents.recording import Recording
from agentic_rl.agents.text import DecodedReply, TextCodec
from agentic_rl.agents.tool_formats import ToolFormat, choose_format
from agentic_rl.core.episode import Message, Turn
from agentic_rl.core.errors import UserError
from agentic_rl.core.picture import Picture
from agentic_rl.core.sampling import Sample, Sampler, SampleRequest, SamplingSettings
from agentic_rl.core.seeds import derive_seed
from agentic_rl.core.tool_call import ToolCall, ToolSchema

_Key = tuple[str, ...]


@dataclass(frozen=True)
class Policy:
    sampler: Sampler
    codec: TextCodec
    context_tokens: int
    vocabulary_size: int  # of the model, which may exceed its tokenizer's
    tool_format_name: str = "auto"
    vision: Vision | None = None

    def dialogue(self, seed: int, group: int) -> "TokenDialogue":
        return TokenDialogue(self, seed, group)

    @cached_property
    def tool_format(self) -> ToolFormat:
        return choose_format(self.tool_format_name, self.codec)


class TokenDialogue:
    """One episode's calls. A prompt reuses the ids of the earlier turn whose text it extends."""

    def __init__(self, policy: Policy, seed: int, group: int) -> None:
        self.recording = Recording()
        self._policy, self._codec = policy, policy.codec
        self._seed, self._group = seed, group
        self._calls = itertools.count()
        self._branches = Branches(policy.codec, policy.vision, self.recording)
        self._own_replies: dict[_Key, tuple[Message, str]] = {}  # each with its escaped text

    async def reply(
        self, messages: list[Message], tools: list[ToolSchema], settings: SamplingSettings
    ) -> Exchange:
        history, pictures = self._separated(messages)
        if tools:
            stops = self._policy.tool_format.stops(tools)
            settings = replace(settings, stop=settings.stop + stops)
        prompt = self._branches.prompt(self._render(history, tools), pictures)
        return await self._continue(prompt, settings, history, tools)

    async def continuation(self, prompt: str, settings: SamplingSettings) -> Exchange:
        history = [{"role": "user", "content": prompt}]
        text = self._codec.with_start(prompt)
        return await self._continue(self._branches.prompt(text, ()), settings, history, [])

    def demonstrate(self, messages: list[Message], tools: list[ToolSchema], reply: Message) -> None:
        """Record a reply that the model should have given."""
        history, pictures = self._separated(messages)
        text = self._render(history, tools)
        with_reply = self._render([*history, reply], tools, asks=False)
        spelled = self._reply_text(reply, text, with_reply)
        ids = self._codec.through_first_end(self._codec.encode(spelled, continues=True))
        prompt, settings = self._branches.prompt(text, pictures), SamplingSettings(len(ids))
        self._require_room(len(prompt.ids) + len(ids) - 1)
        turn = Turn(prompt.parent, prompt.new_ids, ids, None, None, settings, "stop", reply)
        self._keep(prompt, turn, history, self._codec.decode_reply(ids))

    def prefix(self) -> tuple[str, list[int]]:
        """The conversation up to its latest reply, for another episode to `take_over`."""
        return self._branches.prefix()

    def take_over(self, text: str, ids: list[int]) -> None:
        """Continue from another episode's `prefix`, whose tokens are only context here."""
        self._branches.take_over(text, ids)

    async def _continue(
        self,
        prompt: Prompt,
        settings: SamplingSettings,
        history: list[Message],
        tools: list[ToolSchema],
    ) -> Exchange:
        seed = derive_seed(self._seed, next(self._calls))
        sample = await self._sample(prompt, settings, seed)
        decoded = self._codec.decode_reply(sample.ids)
        reply = self._parse(Reply(decoded.text, sample.finish_reason), tools, seed)
        self._own_replies[_key(reply.message)] = reply.message, decoded.escaped
        turn = Turn.of(sample, prompt.parent, prompt.new_ids, settings, reply.message)
        index = self._keep(prompt, turn, history, decoded)
        return Exchange(reply, decoded.text, index, len(prompt.ids), len(sample.ids))

    def _keep(self, prompt: Prompt, turn: Turn, history: list[Message], reply: DecodedReply) -> int:
        return self._branches.add(prompt, turn, reply.escaped + reply.ending, history)

    def _reply_text(self, reply: Message, prompt: str, with_reply: str) -> str:
        """What the model should write after `prompt`: the template's own text, where it is usable.

        Some templates drop a reply's reasoning, or begin it otherwise than their prompt does.
        """
        content = self._codec.escape(reply.get("content"))
        is_plain = isinstance(content, str) and not reply.get("tool_calls")
        added = with_reply[len(prompt) :]
        if with_reply.startswith(prompt) and (not is_plain or content in added):
            return added
        if not is_plain:
            raise UserError("the chat template does not write a tool call after its own prompt")
        is_thinking = prompt.rstrip().endswith("<think>")
        return content.removeprefix("<think>").lstrip("\n") if is_thinking else content

    def _separated(self, messages: list[Message]) -> tuple[list[Message], tuple[Picture, ...]]:
        if not (vision := self._policy.vision) and has_images(messages):
            raise ValueError("a message has an image, and model.vision is false")
        plain, pictures = vision.separated(messages) if vision else (messages, ())
        return _copied(plain), pictures

    def _require_room(self, tokens: int) -> None:
        if tokens >= self._policy.context_tokens:
            self.recording.ran_out_of_context = True
            raise ContextFullError(
                f"the prompt has {tokens} tokens, and the context holds "
                f"{self._policy.context_tokens} (rollout.max_context_tokens)"
            )

    async def _sample(self, prompt: Prompt, settings: SamplingSettings, seed: int) -> Sample:
        self._require_room(len(prompt.ids))
        request = SampleRequest(prompt.ids, settings, seed, self._group, pictures=prompt.pictures)
        try:
            return await self._policy.sampler.sample(request)
        except Exception as error:
            self.recording.sampler_error = error  # the episode fails even if the agent goes on
            raise

    def _parse(self, plain: Reply, tools: list[ToolSchema], seed: int) -> Reply:
        if not tools:
            return plain
        # Clients refuse an id that they have seen, and a served conversation is many dialogues.
        text, calls = self._policy.tool_format.parse(plain.text, tools, f"call_{seed:x}")
        self.recording.count_calls(calls)
        return Reply(text, plain.finish_reason, tuple(calls))

    def _render(
        self, messages: list[Message], tools: list[ToolSchema], *, asks: bool = True
    ) -> str:
        uses_tools = any(m["role"] == "tool" or "tool_calls" in m for m in messages)
        sampled = list(map(self._as_sampled, messages))
        if tools or uses_tools:
            sampled, tools = self._policy.tool_format.prompt(sampled, tools, self._codec.escape)
        return self._codec.render(self._codec.escape(sampled), tools, asks=asks)

    def _as_sampled(self, message: Message) -> Message:
        """A template would spell a reply's tool calls in its own way, and so start a branch."""
        if message["role"] != "assistant" or not isinstance(message.get("content") or "", str):
            return message
        own = self._own_replies.get(_key(message))
        if not own or not _has_same_calls(message, own[0]):
            return message
        others = {key: value for key, value in message.items() if key != "tool_calls"}
        return others | {"content": own[1]}


def _key(reply: Message) -> _Key:
    """A reply's text and the ids of its calls, however a client has stored it."""
    ids = [call.get("id") or "" for call in reply.get("tool_calls") or ()]
    return (reply.get("content") or "", *ids)


def _has_same_calls(one: Message, other: Message) -> bool:
    """Parsing is the slow way, for a client that spells the arguments differently."""
    return one.get("tool_calls") == other.get("tool_calls") or _calls(one) == _calls(other)


def _calls(reply: Message) -> str:
    calls = [(call.name, call.arguments) for call in ToolCall.all_in(reply)]
    return json.dumps(calls, sort_keys=True, default=str)


def _copied(value: Any) -> Any:
    """A deep copy, made several times faster for JSON's types, as every call copies the history."""
    if type(value) is dict:
        return {key: item if type(item) is str else _copied(item) for key, item in value.items()}
    return list(map(_copied, value)) if type(value) is list else copy.deepcopy(value)
