"""A plugin's `completions`: text prompts in, responses in vLLM's completion format out."""

import asyncio
import itertools
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from agentic_rl.agents.plugin.dual_call import Response
from agentic_rl.agents.plugin.prompts import PromptEncoder, ids_digest
from agentic_rl.agents.policy import Policy
from agentic_rl.agents.text_index import TextIndex, text_digest
from agentic_rl.core.rollout import GroupRequest
from agentic_rl.core.sampling import Sample, SampleRequest, SamplingSettings
from agentic_rl.core.seeds import derive_seed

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
_OTHER_KEYS = {"prompt", "n", "seed", "logprobs", "detokenize", "model_name"}


@dataclass(frozen=True)
class Call:
    prompt_digest: bytes  # of its ids
    settings: SamplingSettings
    sample: Sample


def sampling_params(settings: SamplingSettings) -> dict[str, Any]:
    """The settings as a plugin's request spells them."""
    params = {key: getattr(settings, name) for key, name in _SETTINGS.items()}
    return params | {"top_k": settings.top_k or 0, "logprobs": 1, "detokenize": False}


class Completions:
    """Serves and records one batch's calls."""

    def __init__(self, policy: Policy, batch: GroupRequest) -> None:
        """`batch` is any request of the batch: it gives the default settings and the seed."""
        self.calls: list[Call] = []
        self.sampler_error: Exception | None = None
        self._policy = policy
        self._batch = batch
        self._repeats: Counter[bytes] = Counter()  # by the prompt's digest
        self._openings, self._groups = TextIndex[int](), itertools.count()
        self._encoder = PromptEncoder(policy.codec)
        self._at_once = self._most_at_once = 0

    async def complete(self, request: dict[str, Any]) -> Response:
        settings = self._settings_for(request)
        prompt = request["prompt"]
        prompt_ids = self._encode(prompt)
        seeds = [self._seed(prompt, request.get("seed"), k) for k in range(request.get("n") or 1)]
        group = self._group_of(prompt)
        samples = await asyncio.gather(
            *(self._sample(SampleRequest(prompt_ids, settings, seed, group)) for seed in seeds)
        )
        sampled = sum(len(sample.ids) for sample in samples)
        return {
            "object": "text_completion",
            "choices": [self._choice(index, sample) for index, sample in enumerate(samples)],
            "usage": {
                "prompt_tokens": len(prompt_ids),
                "completion_tokens": sampled,
                "total_tokens": len(prompt_ids) + sampled,
            },
        }

    def _settings_for(self, request: dict[str, Any]) -> SamplingSettings:
        if unknown := request.keys() - _SETTINGS.keys() - _OTHER_KEYS:
            raise ValueError(f"a completion request cannot have the keys {sorted(unknown)}")
        if not isinstance(request.get("prompt"), str) or not request["prompt"]:
            raise ValueError("a completion request needs a non-empty string as its prompt")
        given = {name: request[k] for k, name in _SETTINGS.items() if request.get(k) is not None}
        if given.get("top_k") in (0, -1):
            given["top_k"] = None
        if self._batch.evaluation:
            # Plugins pass their training parameters back with every request.
            given.pop("temperature", None)
        return replace(self._batch.settings, **given)

    def _encode(self, prompt: str) -> list[int]:
        ids = self._encoder.encode(prompt, conversations=self._most_at_once + 1)
        if len(ids) >= self._policy.context_tokens:
            raise ValueError(
                f"the prompt has {len(ids)} tokens, and the context holds "
                f"{self._policy.context_tokens} (rollout.max_context_tokens)"
            )
        return ids

    def _seed(self, prompt: str, given: int | None, choice: int) -> int:
        if given is not None:
            return derive_seed(given, choice)
        # Counted for each prompt, so that the order of a plugin's threads hardly matters.
        self._repeats[digest := text_digest(prompt)] += 1
        return derive_seed(self._batch.seed, prompt, self._repeats[digest])

    def _group_of(self, prompt: str) -> int:
        """A plugin does not say which task a prompt is for, but a later turn extends the first."""
        if groups := self._openings.prefixes_of(prompt):
            return min(groups)
        self._openings.add(prompt, group := next(self._groups))
        return group

    async def _sample(self, request: SampleRequest) -> Sample:
        self._at_once += 1
        self._most_at_once = max(self._most_at_once, self._at_once)
        try:
            sample = await self._policy.sampler.sample(request)
        except Exception as error:
            self.sampler_error = error  # the batch fails even if the plugin goes on
            raise
        finally:
            self._at_once -= 1
        self.calls.append(Call(ids_digest(request.prompt_ids), request.settings, sample))
        return sample

    def _choice(self, index: int, sample: Sample) -> dict[str, Any]:
        return {
            "index": index,
            "text": self._policy.codec.decode_reply(sample.ids).text,
            "finish_reason": sample.finish_reason,
            "logprobs": {
                "tokens": [f"token_id:{token}" for token in sample.ids],
                "token_logprobs": list(sample.logprobs),
            },
        }
