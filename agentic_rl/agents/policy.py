"""The model as agents reach it: they speak in messages, and the episode keeps the exact tokens."""

import copy
import itertools
import json
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from agentic_rl.agents.branches import Branches, Prompt
from agentic_rl.agents.dialogue import ContextFullError, Exchange, Recording, Reply
from agentic_rl.agents.images import Vision, has_images
from agentic_rl.agents.messages import normalised, normalised_message
from agentic_rl.agents.routes import RouteKeeper
from agentic_rl.agents.schemas import framed
from agentic_rl.agents.spelling import Speller
from agentic_rl.agents.template import ChatTemplate
from agentic_rl.agents.text import DecodedReply, TextCodec, unescaped
from agentic_rl.agents.thinking import Split
from agentic_rl.core.episode import Message, Turn
from agentic_rl.core.sampling import (
    FinishReason,
    Image,
    Sample,
    Sampler,
    SampleRequest,
    SamplingSettings,
)
from agentic_rl.core.tool_call import ToolCall, ToolSchema
from agentic_rl.runtime.seeds import derive_seed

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
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.codec, self.tool_format_name)

    @cached_property
    def speller(self) -> Speller:
        return Speller(self.template)

    def with_template_options(self, options: dict[str, Any]) -> "Policy":
        """The same model, with these arguments for its template over `chat_template_kwargs`."""
        if (key := json.dumps(options, sort_keys=True, default=str)) not in self._variants:
            codec = copy.copy(self.codec)
            codec.template_kwargs = self.codec.template_kwargs | options
            self._variants[key] = replace(self, codec=codec)
        return self._variants[key]

    @cached_property
    def _variants(self) -> dict[str, "Policy"]:
        return {"{}": self}


class TokenDialogue:
    """One episode's calls. A prompt reuses the ids of the earlier turn whose text it extends."""

    def __init__(self, policy: Policy, seed: int, group: int) -> None:
        self.recording = Recording()
        self._policy, self._codec = policy, policy.codec
        self._template, self._speller = policy.template, policy.speller
        self._seed, self._group = seed, group
        self._sampler = RouteKeeper(policy.sampler)
        self._calls = itertools.count()
        self._branches = Branches(policy.codec, policy.vision, self.recording)
        self._own_replies: dict[_Key, tuple[Message, Message]] = {}  # as given out, and as sampled

    async def reply(
        self,
        messages: list[Message],
        tools: list[ToolSchema],
        settings: SamplingSettings,
        *,
        train: bool = True,
    ) -> Exchange:
        history, images = self._separated(messages)
        begun = history.pop() if history[-1]["role"] == "assistant" else None
        asked = self._render(history, tools)
        prefill = self._speller.prefill(begun, tools, asked) if begun else ""
        settings = self._for_call(settings, tools, asked, prefill)
        prompt = self._branches.prompt(asked + prefill, images)
        seed = derive_seed(self._seed, next(self._calls))
        sample = await self._sample(prompt, settings, seed)
        decoded = self._codec.decode_reply(sample.ids)
        text = prefill + decoded.escaped
        read = self._speller.read_constrained if settings.constraint else self._speller.read
        split = read(text, asked)
        # Clients refuse an id that they have seen, and a served conversation is many dialogues.
        reply = self._parsed(text, split, sample.finish_reason, tools, f"call_{seed:x}")
        if tools:
            self.recording.count_calls(list(reply.tool_calls))
        self._remember(reply, text, asked)
        turn = Turn.of(sample, prompt.parent, prompt.new_ids, settings, reply.message)
        index = self._keep(prompt, replace(turn, train=train), history, decoded)
        answers = unescaped(split.answer), unescaped(read(prefill, asked).answer)
        return Exchange(reply, answers[0], index, len(prompt.ids), len(sample.ids), answers[1])

    async def continuation(
        self, prompt: str, settings: SamplingSettings, *, train: bool = True
    ) -> Exchange:
        encoded = self._branches.prompt(self._codec.with_start(prompt), ())
        sample = await self._sample(encoded, settings, derive_seed(self._seed, next(self._calls)))
        decoded = self._codec.decode_reply(sample.ids)
        reply = Reply(decoded.text, sample.finish_reason, raw_text=decoded.text)
        turn = Turn.of(sample, encoded.parent, encoded.new_ids, settings, reply.message)
        history = [{"role": "user", "content": prompt}]
        index = self._keep(encoded, replace(turn, train=train), history, decoded)
        return Exchange(reply, reply.text, index, len(encoded.ids), len(sample.ids))

    def demonstrate(self, messages: list[Message], tools: list[ToolSchema], reply: Message) -> None:
        """Record a reply that the model should have given. A ValueError says why it could not."""
        history, images = self._separated(messages)
        reply = normalised_message(reply, "a reply")
        asked = self._render(history, tools)
        ids = self._speller.ids(reply, tools, asked)
        self._keep_given(self._branches.prompt(asked, images), ids, history, reply)

    def demonstrate_text(self, text: str) -> None:
        """Record a whole text, with no chat template, and then its end."""
        tokenizer, escape = self._codec.tokenizer, self._template.escape_reply
        text = text.removesuffix(tokenizer.eos_token)
        if escape(text) != text:  # the model would learn to spell the token in pieces
            tokens = (token.content for token in self._codec.markup.values())
            spelled = next((t for t in tokens if t in text and escape(t) != t), "a token")
            raise ValueError(
                f"its text holds {spelled}, which would not be learned as that token; remove it, "
                "or give the conversation as `messages`"
            )
        # The first token needs one before it. Models are pretrained on texts with this between.
        start = tokenizer.bos_token or tokenizer.eos_token
        ids = [*self._codec.encode(text, continues=True), tokenizer.eos_token_id]
        history, reply = [{"role": "user", "content": ""}], {"role": "assistant", "content": text}
        self._keep_given(self._branches.prompt(start, ()), ids, history, reply)

    def prefix(self) -> tuple[str, list[int]]:
        """The conversation up to its latest reply, for another episode to `take_over`."""
        return self._branches.prefix()

    def take_over(self, text: str, ids: list[int]) -> None:
        """Continue from another episode's `prefix`, whose tokens are only context here."""
        self._branches.take_over(text, ids)

    def _separated(self, messages: list[Message]) -> tuple[list[Message], tuple[Image, ...]]:
        messages = normalised(messages)
        if not (vision := self._policy.vision) and has_images(messages):
            raise ValueError("a message has an image, and model.vision is false")
        plain, images = vision.separated(messages) if vision else (messages, ())
        return _copied(plain), images

    def _render(self, messages: list[Message], tools: list[ToolSchema]) -> str:
        if not messages:
            raise ValueError("a prefill needs a message before it")
        return self._template.render(list(map(self._as_sampled, messages)), tools)

    def _for_call(
        self, settings: SamplingSettings, tools: list[ToolSchema], prompt: str, prefill: str
    ) -> SamplingSettings:
        """The settings, with what the template adds for tools or for a schema."""
        if tools and settings.constraint:
            raise ValueError(
                "a call with a schema cannot have tools, as its reply could call none; use the "
                "tools first, and then ask for the answer in a call without them"
            )
        if tools:
            return replace(settings, stop=settings.stop + self._template.tool_format.stops(tools))
        if constraint := settings.constraint:
            return replace(settings, constraint=framed(constraint, self._speller, prompt, prefill))
        return settings

    async def _sample(self, prompt: Prompt, settings: SamplingSettings, seed: int) -> Sample:
        self._require_room(len(prompt.ids))
        request = SampleRequest(
            prompt.ids, settings, seed, self._group, images=prompt.images, episode=self._seed
        )
        try:
            with self.recording.waiting.running():
                return await self._sampler.sample(request)
        except Exception as error:
            self.recording.sampler_error = error  # the episode fails even if the agent goes on
            raise

    def _require_room(self, tokens: int) -> None:
        if tokens >= self._policy.context_tokens:
            self.recording.note_full_context()
            raise ContextFullError(
                f"the prompt has {tokens} tokens, and the context holds "
                f"{self._policy.context_tokens} (rollout.max_context_tokens)"
            )

    def _parsed(
        self, text: str, split: Split, ending: FinishReason, tools: list[ToolSchema], id: str
    ) -> Reply:
        """The reply in the sampled text. Only its answer can call a tool."""
        raw_text, thought, answer = map(unescaped, (text, *split))
        calls: list[ToolCall] = []
        if tools and answer:
            answer, calls = self._template.tool_format.parse(answer, tools, id)
        elif tools:
            calls = self._template.tool_format.calls_in_thought(thought, tools, id)
        return Reply(answer, ending, tuple(calls), thought, raw_text)

    def _keep(self, prompt: Prompt, turn: Turn, history: list[Message], reply: DecodedReply) -> int:
        index = self._branches.add(prompt, turn, reply.escaped + reply.ending, history)
        room = self._policy.context_tokens - len(prompt.ids)
        if turn.finish_reason == "length" and len(turn.sampled_ids) >= room:
            self.recording.note_full_context()
        return index

    def _keep_given(
        self, prompt: Prompt, ids: list[int], history: list[Message], reply: Message
    ) -> None:
        self._require_room(len(prompt.ids) + len(ids) - 1)
        settings = SamplingSettings(len(ids))
        turn = Turn(prompt.parent, prompt.new_ids, ids, None, None, settings, "stop", reply)
        self._keep(prompt, turn, history, self._codec.decode_reply(ids))

    def _remember(self, reply: Reply, text: str, prompt: str) -> None:
        """Keep the reply as sampled, to know it again even from a client that drops thoughts."""
        for message in (replace(reply, reasoning="").message, reply.message):
            sampled = self._speller.as_sampled(message, text, prompt)
            self._own_replies[_key(message)] = message, sampled

    def _as_sampled(self, message: Message) -> Message:
        if message["role"] != "assistant" or not isinstance(message["content"], str):
            return message
        own = self._own_replies.get(_key(message))
        if not own or not _has_same_calls(message, own[0]):
            return message
        return {key: value for key, value in message.items() if key not in own[0]} | own[1]


def _key(reply: Message) -> _Key:
    """A reply's text, its thought and the ids of its calls, however a client has stored it."""
    ids = [call.get("id") or "" for call in reply.get("tool_calls") or ()]
    return (reply["content"], reply.get("reasoning_content", ""), *ids)


def _has_same_calls(one: Message, other: Message) -> bool:
    """Whether two replies make the same calls. Parsing is slow, so the spelling goes first."""
    return one.get("tool_calls") == other.get("tool_calls") or _calls(one) == _calls(other)


def _calls(reply: Message) -> str:
    calls = [(call.name, call.arguments) for call in ToolCall.all_in(reply)]
    return json.dumps(calls, sort_keys=True, default=str)


def _copied(value: Any) -> Any:
    """A deep copy, made several times faster for JSON's types, as every call copies the history."""
    if type(value) is dict:
        return {key: item if type(item) is str else _copied(item) for key, item in value.items()}
    return list(map(_copied, value)) if type(value) is list else copy.deepcopy(value)
