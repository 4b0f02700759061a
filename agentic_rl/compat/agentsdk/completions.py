"""A plugin's `completions`: text prompts in, responses in vLLM's completion format out."""

import asyncio
import hashlib
import itertools
from array import array
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from agentic_rl.agents.branches import PieceCache, TextIndex, text_digest
from agentic_rl.agents.dialogue import ContextFullError
from agentic_rl.agents.external import SecondModelError, never_greedy
from agentic_rl.agents.images import has_images
from agentic_rl.agents.messages import normalised
from agentic_rl.agents.policy import Policy
from agentic_rl.agents.routes import RouteKeeper
from agentic_rl.agents.template import ChatTemplate
from agentic_rl.agents.text import TextCodec
from agentic_rl.compat.agentsdk.shares import share_of
from agentic_rl.core.episode import Message
from agentic_rl.core.loop import GroupRequest
from agentic_rl.core.sampling import Sample, SampleRequest, SamplingSettings
from agentic_rl.runtime.redaction import redacted_prompt
from agentic_rl.runtime.seeds import derive_seed
from agentic_rl.runtime.service_calls import ServiceCalls

Response = dict[str, Any]
_SETTINGS = {
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
}
_OTHER_KEYS = {"prompt", "n", "seed", "logprobs", "detokenize", "model_name", "model"}
_MAX_EMPTY_REPLIES = 100  # for each episode; a loop that they do not end gets an error


def chat_prompt(template: ChatTemplate, messages: list[Message]) -> str:
    """The text prompt for a plugin's conversation."""
    plain = normalised(messages)
    if has_images(plain):
        raise ValueError("a plugin's messages can hold no image")
    if plain[-1]["role"] == "assistant":
        raise ValueError("the last message is the assistant's; to prefill, send a text prompt")
    return template.render(plain, [])


class PromptEncoder:
    """Encodes prompts, adding the tokenizer's special ids unless a prompt has its start token."""

    def __init__(self, codec: TextCodec) -> None:
        self._tokenizer = tokenizer = codec.tokenizer
        self._pieces = PieceCache(tokenizer, codec.encode)
        bare, whole = codec.encode("a", continues=False), tokenizer.encode("a")
        start = whole.index(bare[0])
        self._before, self._after = whole[:start], whole[start + len(bare) :]
        self._longest = 0

    def encode(self, prompt: str, conversations: int = 1) -> list[int]:
        """The prompt's ids. The cache has room for as many `conversations` as take turns."""
        ids = self._pieces.encode(prompt, continues=False, room=2 * conversations * self._longest)
        self._longest = max(self._longest, len(ids))
        start = self._tokenizer.bos_token
        return ids if start and prompt.startswith(start) else [*self._before, *ids, *self._after]


def ids_digest(ids: "list[int] | memoryview") -> bytes:
    """A hash of a prompt's ids, which are too long to keep for every call."""
    return hashlib.sha256(array("i", ids) if isinstance(ids, list) else ids).digest()


@dataclass(frozen=True)
class Call:
    prompt_digest: bytes  # of its ids
    reply_digest: bytes  # of its text
    prompt_pieces: tuple[str, ...]  # its text, cut at turns' ends; empty unless prompts are kept
    settings: SamplingSettings
    sample: Sample


def sampling_params(settings: SamplingSettings) -> dict[str, Any]:
    """The settings as a plugin's request spells them."""
    params = {key: getattr(settings, name) for key, name in _SETTINGS.items()}
    return params | {"top_k": settings.top_k or 0, "logprobs": 1, "detokenize": False}


class Completions(ServiceCalls):
    """Serves and records the calls of one batch, or of this worker's share of it."""

    def __init__(self, policy: Policy, members: list[GroupRequest], *, keep_prompts: bool) -> None:
        super().__init__(episodes=len(members))
        self.calls: list[Call] = []
        self.overflows: set[tuple[int, bytes]] = set()  # length and digest of prompts too long
        self._policy, self._sampler = policy, RouteKeeper(policy.sampler)
        self._batch = members[0]  # any of them gives the default settings
        self._share = share = share_of(members[0])
        self._salts: dict[int, tuple[int, ...]] = {}  # by group
        self._empty_replies_left = _MAX_EMPTY_REPLIES * len(members)
        self._models: set[str] = set()
        self._keeps_prompts = keep_prompts
        self._pieces: dict[str, str] = {}  # one copy of each, as prompts repeat earlier ones
        self._turn_end = policy.codec.decode([policy.codec.turn_ends.after_reply])
        self._repeats: Counter[bytes] = Counter()  # by the prompt's digest
        self._openings, self._groups = TextIndex[int](), itertools.count(share.number, share.count)
        self._encoder = PromptEncoder(policy.codec)
        self._at_once = self._most_at_once = 0

    async def complete(self, request: dict[str, Any]) -> Response:
        self._check(request)
        prompt, count = redacted_prompt(request["prompt"]), request.get("n") or 1
        prompt_ids = self._encoder.encode(prompt, conversations=self._most_at_once + 1)
        if len(prompt_ids) >= self._policy.context_tokens:
            replies = [self._empty_reply(prompt_ids)] * count
        else:
            settings, group = self._settings_for(request), self._group_of(prompt)
            seeds = [self._seed(prompt, group, request.get("seed"), k) for k in range(count)]
            requests = (SampleRequest(prompt_ids, settings, seed, group) for seed in seeds)
            replies = await asyncio.gather(*(self._reply(prompt, each) for each in requests))
        sampled = sum(len(sample.ids) for _, sample in replies)
        return {
            "object": "text_completion",
            "choices": [_choice(index, *reply) for index, reply in enumerate(replies)],
            "usage": {
                "prompt_tokens": len(prompt_ids),
                "completion_tokens": sampled,
                "total_tokens": len(prompt_ids) + sampled,
            },
        }

    def prompt_of(self, call: Call) -> str:
        return self._turn_end.join(call.prompt_pieces)

    def _check(self, request: dict[str, Any]) -> None:
        if unknown := request.keys() - _SETTINGS.keys() - _OTHER_KEYS:
            raise ValueError(f"a completion request cannot have the keys {sorted(unknown)}")
        if not isinstance(request.get("prompt"), str) or not request["prompt"]:
            raise ValueError("a completion request needs a non-empty string as its prompt")
        if model := request.get("model"):
            self._models.add(str(model).lower())
        if len(self._models) > 1:
            self.outage = self.outage or SecondModelError(
                f"the plugin called more than one model, {sorted(self._models)!r:.200}, and "
                "server_addresses has only the policy. Give a judge or another model its own URL, "
                "and call the policy by one name"
            )
            raise self.outage

    def _settings_for(self, request: dict[str, Any]) -> SamplingSettings:
        given = {name: request[k] for k, name in _SETTINGS.items() if request.get(k) is not None}
        if given.get("top_k") in (0, -1):
            given["top_k"] = None
        if not self._batch.evaluation:
            return never_greedy(replace(self._batch.settings, **given), self._batch.settings)
        given.pop("temperature", None)  # plugins pass their training parameters back each time
        return replace(self._batch.settings, **given)

    def _empty_reply(self, prompt_ids: list[int]) -> tuple[str, Sample]:
        """The answer to a prompt that is too long. An error would end the whole batch."""
        self.overflows.add((len(prompt_ids), ids_digest(prompt_ids)))
        self._empty_replies_left -= 1
        if self._empty_replies_left < 0:
            raise too_long(len(prompt_ids), self._policy)
        return "", Sample([], [], "length", version=0)

    def _seed(self, prompt: str, group: int, given: int | None, choice: int) -> int:
        if given is not None:
            return derive_seed(given, choice)
        # Counted for each prompt, so that the order of a plugin's threads hardly matters.
        self._repeats[digest := text_digest(prompt)] += 1
        return derive_seed(self._share.seed, prompt, self._repeats[digest], *self._salts[group])

    def _group_of(self, prompt: str) -> int:
        """The prompt's group, by the first turn that it extends, as a plugin names no task."""
        if groups := self._openings.prefixes_of(prompt):
            return min(groups)
        self._openings.add(prompt, group := next(self._groups))
        self._salts[group] = self._share.salt(text_digest(prompt))
        return group

    async def _reply(self, prompt: str, request: SampleRequest) -> tuple[str, Sample]:
        self._at_once += 1
        self._most_at_once = max(self._most_at_once, self._at_once)
        try:
            with self.waiting.running():
                sample = await self._sampler.sample(request)
        except Exception as error:
            self.outage = error  # the batch fails even if the plugin goes on
            raise
        finally:
            self._at_once -= 1
        text = self._policy.codec.decode_reply(sample.ids).text
        pieces = prompt.split(self._turn_end) if self._keeps_prompts else ()
        kept = tuple(self._pieces.setdefault(piece, piece) for piece in pieces)
        digests = ids_digest(request.prompt_ids), text_digest(text)
        self.calls.append(Call(*digests, kept, request.settings, sample))
        return text, sample


def too_long(tokens: int, policy: Policy) -> ContextFullError:
    return ContextFullError(
        f"the prompt has {tokens} tokens, and the context holds {policy.context_tokens} "
        "(rollout.max_context_tokens)"
    )


def _choice(index: int, text: str, sample: Sample) -> dict[str, Any]:
    return {
        "index": index,
        "text": text,
        "finish_reason": sample.finish_reason,
        "logprobs": {
            "tokens": [f"token_id:{token}" for token in sample.ids],
            "token_logprobs": list(sample.logprobs),
        },
    }
