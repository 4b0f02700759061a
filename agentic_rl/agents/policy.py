"""The model as agents reach it: they speak in messages, and the episode keeps the exact tokens."""

import copy
import itertools
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from agentic_rl.agents.branches import Branches, Prompt
from agentic_rl.agents.call_options import NO_OPTIONS, CallOptions, Draft, ScoredToken
from agentic_rl.agents.dialogue import ContextFullError, Exchange, Recording, Reply
from agentic_rl.agents.drafts import DraftSampler
from agentic_rl.agents.images import Vision, has_images
from agentic_rl.agents.messages import normalised, normalised_message
from agentic_rl.agents.question import Question
from agentic_rl.agents.routes import RouteKeeper
from agentic_rl.agents.spelling import Speller
from agentic_rl.agents.template import ASKED, ChatTemplate
from agentic_rl.agents.text import DecodedReply, TextCodec, unescaped
from agentic_rl.core.episode import Message, Turn
from agentic_rl.core.sampling import (
    Image,
    Sample,
    Sampler,
    SampleRequest,
    SamplingSettings,
)
from agentic_rl.core.tool_call import ToolCall, ToolSchema
from agentic_rl.runtime.seeds import derive_seed

_Key = tuple[str, ...]
_SWITCHES = ("enable_thinking", "thinking")  # the names under which templates turn thinking on
_KEPT_VARIANTS = 64


@dataclass(frozen=True)
class Policy:
    """A local model as agents talk to it: a sampler, with its tokenizer and chat template."""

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
        if not options:
            return self
        key = json.dumps(options, sort_keys=True, default=str)
        if not (variant := self._variants.get(key)):
            codec = copy.copy(self.codec)
            codec.template_kwargs = self.codec.template_kwargs | options
            codec.grammars = self.codec.grammars
            if len(self._variants) >= _KEPT_VARIANTS:  # a client may vary them without end
                self._variants.clear()
            variant = self._variants[key] = replace(self, codec=codec)
        return variant

    def for_call(self, options: CallOptions) -> "Policy":
        """The same model, with those of a client's arguments that its template reads."""
        switches: dict[str, Any]
        switches = {} if options.thinks is None else dict.fromkeys(_SWITCHES, options.thinks)
        if switches and not self.codec.client_arguments(switches):
            # The effort is then the template's switch, or is refused.
            is_off = self.codec.template_kwargs.get("reasoning_effort") == "none"
            if not options.thinks or is_off:
                switches["reasoning_effort"] = "high" if options.thinks else "none"
        policy = self._with_client_arguments(switches | options.template)
        for name, value in options.hints.items():
            policy = policy._with_hint(name, value)
        return policy

    def _with_client_arguments(self, arguments: dict[str, Any]) -> "Policy":
        return self.with_template_options(self.codec.client_arguments(arguments))

    def _with_hint(self, name: str, value: Any) -> "Policy":
        """A hint yields to what is set explicitly, and to a template that has no such value."""
        given = self.codec.template_kwargs
        is_off = any(given.get(switch) is False for switch in _SWITCHES)
        if name in given or (is_off and name == "reasoning_effort"):
            return self
        hinted = self._with_client_arguments({name: value})
        return hinted if hinted is self or hinted._can_ask else self

    @cached_property
    def _can_ask(self) -> bool:
        return bool(self.template.tried(ASKED))

    @cached_property
    def _variants(self) -> dict[str, "Policy"]:
        return {}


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
        options: CallOptions = NO_OPTIONS,
    ) -> Exchange:
        asked = self._asked(messages, tools, options)
        settings, prompt = asked.settings(settings), self._prompt(asked)
        # Clients refuse an id that they have seen, and a served conversation is many dialogues.
        id = f"call_{(seed := self._next_seed()):x}"
        sample = await self._sample(prompt, settings, seed, options, partial(asked.draft, settings))
        whole = asked.read(sample, settings, id)
        reading = asked.to_first_call(whole, settings, id) if options.one_call else whole
        sample, decoded, reply, answer = reading
        if tools:
            self.recording.count_calls(list(reply.tool_calls))
        if reply.message == whole.reply.message:  # or the template must write what closes a call
            self._remember(reply, asked.prefill + whole.decoded.escaped, asked)
        turn = Turn.of(sample, prompt.parent, prompt.new_ids, settings, reply.message)
        index = self._keep(prompt, replace(turn, train=train), asked.history, decoded)
        counts, tokens = (len(prompt.ids), len(sample.ids)), self._scored(sample, options)
        return Exchange(reply, answer, index, *counts, asked.given_answer(settings), tokens)

    async def continuation(
        self,
        prompt: str,
        settings: SamplingSettings,
        *,
        train: bool = True,
        options: CallOptions = NO_OPTIONS,
    ) -> Exchange:
        encoded = self._branches.prompt(self._codec.with_start(prompt), ())
        sample = await self._sample(encoded, settings, self._next_seed(), options, _raw_draft)
        decoded = self._codec.decode_sample(sample, settings)
        reply = Reply(decoded.text, sample.finish_reason, raw_text=decoded.text)
        turn = Turn.of(sample, encoded.parent, encoded.new_ids, settings, reply.message)
        history = [{"role": "user", "content": prompt}]
        index = self._keep(encoded, replace(turn, train=train), history, decoded)
        tokens = self._scored(sample, options)
        return Exchange(reply, reply.text, index, len(encoded.ids), len(sample.ids), "", tokens)

    def prompt_tokens(
        self, messages: list[Message], tools: list[ToolSchema], options: CallOptions
    ) -> int:
        return len(self._prompt(self._asked(messages, tools, options)).ids)

    def demonstrate(self, messages: list[Message], tools: list[ToolSchema], reply: Message) -> None:
        """Record a reply that the model should have given. A ValueError says why it could not."""
        history, images = self._separated(messages)
        reply = normalised_message(reply, "a reply")
        asked = self._render(self._template, history, tools)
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

    def _asked(
        self, messages: list[Message], tools: list[ToolSchema], options: CallOptions
    ) -> Question:
        policy = self._policy.for_call(options)
        history, images = self._separated(messages)
        begun = history.pop() if history[-1]["role"] == "assistant" else None
        text = self._render(policy.template, history, tools)
        if options.thinks is False and policy.speller.must_think(text):
            raise ValueError(
                "the request turns thinking off, and this model always thinks; to let it, list the "
                "request's field (such as thinking) in gateway.ignore_fields"
            )
        prefill = policy.speller.prefill(begun, tools, text) if begun else ""
        return Question(policy.speller, history, images, tools, options, text, prefill)

    def _prompt(self, asked: Question) -> Prompt:
        return self._branches.prompt(asked.text + asked.prefill, asked.images)

    def _render(
        self, template: ChatTemplate, messages: list[Message], tools: list[ToolSchema]
    ) -> str:
        if not messages:
            raise ValueError("a prefill needs a message before it")
        return template.render(list(map(self._as_sampled, messages)), tools)

    def _next_seed(self) -> int:
        return derive_seed(self._seed, next(self._calls))

    async def _sample(
        self,
        prompt: Prompt,
        settings: SamplingSettings,
        seed: int,
        options: CallOptions,
        draft: Callable[[str, int], Draft],
    ) -> Sample:
        self._require_room(len(prompt.ids))
        request = SampleRequest(
            prompt.ids,
            settings,
            seed,
            self._group,
            images=prompt.images,
            episode=self._seed,
            alternatives=options.logprobs or 0,
        )
        sampler: Sampler = self._sampler
        if show := options.on_draft:
            sampler = DraftSampler(sampler, self._codec, lambda t: draft(t, len(prompt.ids)), show)
        try:
            with self.recording.waiting.running():
                return await sampler.sample(request)
        except Exception as error:
            self.recording.sampler_error = error  # the episode fails even if the agent goes on
            raise

    def _scored(self, sample: Sample, options: CallOptions) -> tuple[ScoredToken, ...]:
        if options.logprobs is None:
            return ()
        if options.logprobs and not sample.alternatives:
            raise RuntimeError("the sampler did not report the likeliest tokens (top_logprobs)")
        spell, likeliest = self._codec.spelling, sample.alternatives or [()] * len(sample.ids)
        return tuple(
            ScoredToken(spell(id), logprob, tuple(ScoredToken(spell(i), p) for i, p in others))
            for id, logprob, others in zip(sample.ids, sample.logprobs, likeliest, strict=True)
        )

    def _require_room(self, tokens: int) -> None:
        if tokens >= self._policy.context_tokens:
            self.recording.note_full_context()
            raise ContextFullError(
                f"the prompt has {tokens} tokens, and the context holds "
                f"{self._policy.context_tokens} (rollout.max_context_tokens)"
            )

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

    def _remember(self, reply: Reply, text: str, asked: Question) -> None:
        """Keep the reply as sampled, to know it again even from a client that drops thoughts."""
        for message in (replace(reply, reasoning="").message, reply.message):
            sampled = asked.speller.as_sampled(message, text, asked.text)
            self._own_replies[_key(message)] = message, sampled

    def _as_sampled(self, message: Message) -> Message:
        if message["role"] != "assistant" or not isinstance(message["content"], str):
            return message
        own = self._own_replies.get(_key(message))
        if not own or not _has_same_calls(message, own[0]):
            return message
        return {key: value for key, value in message.items() if key not in own[0]} | own[1]


def _raw_draft(text: str, prompt_tokens: int) -> Draft:
    return Draft("", unescaped(text), "", prompt_tokens)


def _key(reply: Message) -> _Key:
    """A reply's text, its thought and the ids of its calls, however a client has stored it."""
    ids = [call.get("id") or "" for call in reply.get("tool_calls") or ()]
    # A stream sends the text before it is known whether a call will follow, and so strip it.
    return (
        reply["content"].strip() if ids else reply["content"],
        reply.get("reasoning_content", ""),
        *ids,
    )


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
