"""Choosing tokens inside an SGLang rank, in place of its own sampler.

That one takes log-probs after the penalties and the ban on ending, honours seeds only with slower
kernels, and would start a grammar again when a request is resent after a weight update.
"""

import json
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from agentic_rl.core.grammar import Grammars
from agentic_rl.core.sampling import SamplingSettings
from agentic_rl.core.token_masks import TokenMasks
from agentic_rl.samplers.drawing import draw, penalize_repeats_

ORDER_KEY = "agentic_rl_order"  # among a request's `custom_params`


@dataclass(frozen=True)
class Order:
    """What a request carries to the ranks."""

    settings: SamplingSettings
    seed: int
    begun: int  # how many of the prompt's last tokens are the reply so far
    alternatives: int = 0  # as in `SampleRequest`

    def to_text(self) -> str:
        return json.dumps([self.settings.as_json(), self.seed, self.begun, self.alternatives])

    @classmethod
    def from_text(cls, text: str) -> "Order":
        settings, *numbers = json.loads(text)
        return cls(SamplingSettings.from_json(settings), *numbers)


@dataclass(frozen=True)
class _Drawn:
    """One pass's tokens. Reading them makes the host wait for the device, so few passes do."""

    tokens: Tensor

    @cached_property
    def ids(self) -> list[int]:
        return self.tokens.tolist()


class _Reply:
    """What a request's next token depends on, beside its logits."""

    def __init__(self, request: Any, grammars: Grammars, logits: Tensor) -> None:
        self.order = Order.from_text(request.sampling_params.custom_params[ORDER_KEY])
        self.settings = settings = self.order.settings
        self.matcher = grammars.matcher(settings.constraint) if settings.constraint else None
        is_penalized = settings.presence_penalty or settings.frequency_penalty
        self.penalties = torch.zeros_like(logits[0]) if is_penalized else None
        self.position = 0  # of the next token in the whole reply
        self.latest: tuple[_Drawn, int] | None = None  # its last pass, and its row there
        self._seen: set[int] = set()
        self._read = 0  # of the request's output ids
        prompt = request.origin_input_ids
        self.is_seen: Tensor | None = None  # of each id, for the repetition penalty
        if settings.repetition_penalty != 1:
            self.is_seen = torch.zeros_like(logits[0], dtype=torch.bool)
            self.is_seen[list(prompt)] = True
        self._note(list(prompt[len(prompt) - self.order.begun :]))

    def follow(self, request: Any, length: int) -> None:
        """Moves to the pass that has read `length` tokens.

        A chunked prefill, or one after a retraction, draws tokens that are thrown away. And where
        scheduling overlaps the passes, the last token is not yet among the output ids.
        """
        sampled = max(0, length - len(request.origin_input_ids))
        self.position = self.order.begun + sampled
        needs_ids = self.matcher or self.penalties is not None or self.is_seen is not None
        if needs_ids and sampled > self._read:
            new = list(request.output_ids[self._read : sampled])
            if self.latest and sampled == len(request.output_ids) + 1:
                drawn, row = self.latest
                new.append(drawn.ids[row])
            if len(new) != sampled - self._read:
                raise RuntimeError("SGLang did not keep the ids that a request sampled")
            self._note(new)
            self._read = sampled

    def _note(self, ids: list[int]) -> None:
        if self.matcher:
            self.matcher.advance(ids)
        if self.is_seen is not None and ids:
            self.is_seen[ids] = True
        if self.penalties is not None:
            for id in ids:
                presence = self.settings.presence_penalty * (id not in self._seen)
                penalty = presence + self.settings.frequency_penalty
                self.penalties[id] += penalty / self.settings.logprob_temperature
                self._seen.add(id)


class Chooser:
    """Every rank of an engine has the whole logits, and so chooses the same tokens."""

    def __init__(
        self, grammars: Grammars, ends: frozenset[int], banned: frozenset[int], *, pins: bool
    ) -> None:
        self._grammars, self._pins = grammars, pins
        self._ends, self._banned = sorted(ends), sorted(banned)

    def sample(self, requests: list[Any], output: Any, batch: Any) -> Tensor:
        """Stands in for `ModelRunner.sample`: returns the tokens, and notes their log-probs."""
        logits = output.next_token_logits.float()
        self._device = logits.device
        replies = [self._reply_of(request, logits) for request in requests]
        for reply, request, length in zip(
            replies, requests, batch.seq_lens_cpu.tolist(), strict=True
        ):
            reply.follow(request, length)
        if any(reply.matcher for reply in replies):
            masks = TokenMasks.of(r.matcher.mask() if r.matcher else None for r in replies)
            masks.to(logits.device).apply_(logits, banned=-math.inf)
        logits.div_(self._column([reply.settings.logprob_temperature for reply in replies]))
        logprobs = logits.log_softmax(1)
        drawn = _Drawn(self._choose(logits, replies))
        for row, reply in enumerate(replies):
            reply.latest = drawn, row
        output.next_token_logprobs = logprobs.gather(1, drawn.tokens[:, None]).squeeze(1)
        if most := max(counts := [reply.order.alternatives for reply in replies]):
            output.next_token_top_logprobs_val, output.next_token_top_logprobs_idx = (
                [row[:count] for row, count in zip(rows, counts, strict=True)]
                for rows in logprobs.topk(most)
            )
        return drawn.tokens

    def _reply_of(self, request: Any, logits: Tensor) -> _Reply:
        """It is kept on SGLang's own object, and so goes when that does."""
        if not hasattr(request, ORDER_KEY):
            setattr(request, ORDER_KEY, _Reply(request, self._grammars, logits))
        return getattr(request, ORDER_KEY)

    def _choose(self, scores: Tensor, replies: list[_Reply]) -> Tensor:
        self._restrict(scores, replies)
        settings = [reply.settings for reply in replies]
        is_greedy = [not (s.temperature and s.top_p) or s.top_k == 1 for s in settings]
        if rows := [n for n, s in enumerate(settings) if _has_filter(s) and not is_greedy[n]]:
            lowest = scores.new_full((len(scores), 1), -math.inf)
            index = self._tensor(rows)
            lowest[index] = self._lowest_allowed(scores[index], [settings[n] for n in rows])
            scores.masked_fill_(scores < lowest, -math.inf)
        seeds, positions = [r.order.seed for r in replies], [r.position for r in replies]
        tokens = draw(scores.softmax(1), seeds, positions, pins=self._pins)
        return scores.argmax(1).where(self._tensor(is_greedy), tokens) if any(is_greedy) else tokens

    def _restrict(self, scores: Tensor, replies: list[_Reply]) -> None:
        if self._banned:
            scores.index_fill_(1, self._tensor(self._banned), -math.inf)
        is_early = [reply.position < reply.settings.min_new_tokens for reply in replies]
        if self._ends and any(is_early):
            ends = self._tensor(self._ends)
            scores[:, ends] = scores[:, ends].masked_fill(self._column(is_early), -math.inf)
        for row, reply in enumerate(replies):
            if reply.is_seen is not None:
                penalize_repeats_(scores[row], reply.is_seen, reply.settings.repetition_penalty)
            if reply.penalties is not None:
                scores[row] -= reply.penalties

    def _lowest_allowed(self, scores: Tensor, settings: list[SamplingSettings]) -> Tensor:
        """Returns [rows, 1], after min-p, then top-k, then top-p of what is left."""
        top_ks = [min(s.top_k or scores.shape[1], scores.shape[1]) for s in settings]
        best = scores.topk(max(top_ks)).values
        is_kept = torch.arange(best.shape[1], device=best.device) < self._column(top_ks)
        is_kept &= best >= best[:, :1] + self._column([float(s.min_p) for s in settings]).log()
        probs = best.masked_fill(~is_kept, -math.inf).softmax(1)
        # With no top-p, a sum that rounds up to 1 must not cut the tail.
        top_ps = self._column([float(s.top_p) if s.top_p < 1 else 2.0 for s in settings])
        is_kept &= probs.cumsum(1) - probs < top_ps
        return best.gather(1, (is_kept.sum(1, keepdim=True) - 1).clamp(min=0))

    def _column(self, values: list[Any]) -> Tensor:
        return self._tensor(values)[:, None]

    def _tensor(self, values: list[Any]) -> Tensor:
        """Pinned, so that the host need not wait for the pass before."""
        return torch.tensor(values, pin_memory=self._pins).to(self._device, non_blocking=self._pins)


def _has_filter(settings: SamplingSettings) -> bool:
    return bool(settings.top_k or settings.min_p or settings.top_p < 1)
