"""The model as agents reach it: they speak in messages, and the episode keeps the exact tokens."""

import copy
import itertools
import json
from dataclasses import dataclass, replace
from functools import cached_property

from agentic_rl.agents.dialogue import ContextFullError, Exchange, Reply
from agentic_rl.agents.recording import Recording
from agentic_rl.agents.text import TextCodec
from agentic_rl.agents.tool_formats import FORMATS, ToolFormat, detect_format
from agentic_rl.core.episode import Message, Turn
from agentic_rl.core.sampling import Sample, Sampler, SampleRequest, SamplingSettings
from agentic_rl.core.seeds import derive_seed
from agentic_rl.core.tool_call import ToolCall, ToolSchema, tool_schema


@dataclass(frozen=True)
class Policy:
    sampler: Sampler
    codec: TextCodec
    context_tokens: int
    vocabulary_size: int  # of the model, which may exceed its tokenizer's
    tool_format_name: str = "auto"

    def dialogue(self, seed: int, group: int) -> "TokenDialogue":
        return TokenDialogue(self, seed, group)

    @cached_property
    def tool_format(self) -> ToolFormat:
        chat = [{"role": "user", "content": "Hello"}]
        tool = tool_schema("greet", "Greets.", {"type": "object", "properties": {}})
        if self.tool_format_name == "tags":
            return FORMATS["tags"]
        renderings = self.codec.render(chat, [tool]), self.codec.render(chat, None)
        if self.tool_format_name == "auto":
            return detect_format(*renderings)
        if len(set(renderings)) == 1:
            raise ValueError("the chat template ignores `tools`; set model.tool_format to tags")
        return FORMATS[self.tool_format_name]


@dataclass(frozen=True)
class _Branch:
    """The conversation up to the end of a turn, as text and as the ids that the model saw."""

    turn: int | None
    text: str
    ids: list[int]


class TokenDialogue:
    def __init__(self, policy: Policy, seed: int, group: int) -> None:
        self.recording = Recording()
        self._policy, self._codec = policy, policy.codec
        self._seed, self._group = seed, group
        self._calls = itertools.count()
        self._branches = [_Branch(None, "", [])]
        self._own_replies: dict[str, str] = {}  # by `_identity`, in escaped form

    async def reply(
        self, messages: list[Message], tools: list[ToolSchema], settings: SamplingSettings
    ) -> Exchange:
        history = copy.deepcopy(messages)
        if tools:
            stops = self._policy.tool_format.stops(tools)
            settings = replace(settings, stop=settings.stop + stops)
        return await self._continue(self._render(history, tools), settings, history, tools)

    async def continuation(self, prompt: str, settings: SamplingSettings) -> Exchange:
        history = [{"role": "user", "content": prompt}]
        return await self._continue(self._codec.with_start(prompt), settings, history, [])

    async def _continue(
        self, text: str, settings: SamplingSettings, history: list[Message], tools: list[ToolSchema]
    ) -> Exchange:
        branch = self._longest_branch_within(text)
        context_ids = self._codec.encode(text[len(branch.text) :], continues=bool(branch.ids))
        prompt_ids, call = branch.ids + context_ids, next(self._calls)
        sample = await self._sample(prompt_ids, settings, call)
        decoded = self._codec.decode_reply(sample.ids)
        reply = self._parse(Reply(decoded.text, sample.finish_reason), tools, call)
        self._own_replies[_identity(reply.message)] = decoded.escaped
        turn = Turn.of(sample, branch.turn, context_ids, settings, reply.message)
        index = self.recording.add(turn, history)
        text += decoded.escaped + decoded.ending
        self._branches.append(_Branch(index, text, prompt_ids + sample.ids))
        return Exchange(reply, decoded.text, index, len(prompt_ids), len(sample.ids))

    async def _sample(self, prompt_ids: list[int], settings: SamplingSettings, call: int) -> Sample:
        if len(prompt_ids) >= self._policy.context_tokens:
            self.recording.ran_out_of_context = True
            raise ContextFullError(
                f"the prompt has {len(prompt_ids)} tokens, and the context holds "
                f"{self._policy.context_tokens} (rollout.max_context_tokens)"
            )
        request = SampleRequest(prompt_ids, settings, derive_seed(self._seed, call), self._group)
        try:
            return await self._policy.sampler.sample(request)
        except Exception as error:
            self.recording.sampler_error = error  # the episode fails even if the agent goes on
            raise

    def _parse(self, plain: Reply, tools: list[ToolSchema], call: int) -> Reply:
        if not tools:
            return plain
        # Clients refuse an id that they have seen, and a served conversation is many dialogues.
        id = f"call_{derive_seed(self._seed, call):x}"
        text, calls = self._policy.tool_format.parse(plain.text, tools, id)
        self.recording.count_calls(calls)
        return Reply(text, plain.finish_reason, tuple(calls))

    def _render(self, messages: list[Message], tools: list[ToolSchema]) -> str:
        uses_tools = any(m["role"] == "tool" or "tool_calls" in m for m in messages)
        sampled = list(map(self._as_sampled, messages))
        if tools or uses_tools:
            sampled, tools = self._policy.tool_format.prompt(sampled, tools)
        return self._codec.render(self._codec.escape(sampled), tools)

    def _as_sampled(self, message: Message) -> Message:
        """A template would spell a reply's tool calls in its own way, and so start a branch."""
        if message["role"] != "assistant" or _identity(message) not in self._own_replies:
            return message
        others = {key: value for key, value in message.items() if key != "tool_calls"}
        return others | {"content": self._own_replies[_identity(message)]}

    def _longest_branch_within(self, text: str) -> _Branch:
        """The turn that `text` continues.

        Comparing rendered text covers every template alike. If the template or the agent has
        rewritten a reply, its branch no longer matches, and the next turn forks before it.
        """
        seen = (branch for branch in self._branches if branch.turn not in self.recording.dropped)
        within = (b for b in seen if len(b.text) < len(text) and text.startswith(b.text))
        return max(within, key=lambda branch: len(branch.text))


def _identity(message: Message) -> str:
    """The same for a reply however a client has stored it."""
    calls = [(call.id, call.name, call.arguments) for call in ToolCall.all_in(message)]
    return json.dumps([message.get("content") or "", calls], sort_keys=True, default=str)
