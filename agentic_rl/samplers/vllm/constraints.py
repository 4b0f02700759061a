"""Constrained sampling inside a vLLM worker.

vLLM's own structured output would start its grammar again when a request is resent after a weight
update, and its logits processors run after the log-probs are taken.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from agentic_rl.core.grammar import Grammars, Matcher
from agentic_rl.core.sampling import Constraint
from agentic_rl.core.token_masks import TokenMasks
from agentic_rl.samplers.reply import GrowingReply

_KEY = "agentic_rl_constraint"


def extra_args(reply: GrowingReply) -> dict[str, Any]:
    """What a request carries to the workers: its constraint, begun by the reply so far."""
    if not (constraint := reply.settings.constraint):
        return {}
    return {_KEY: vars(replace(constraint, begun_ids=(*constraint.begun_ids, *reply.sampled_ids)))}


@dataclass
class _Progress:
    matcher: Matcher
    read: int = 0  # of the request's output ids


class MaskLogits:
    """A pre-hook for vLLM's sampler.

    It follows each request's output ids and not the steps, as a chunked prefill, or one after a
    preemption, samples tokens that are thrown away.
    """

    def __init__(self, runner: Any, grammars: Grammars) -> None:
        self._runner, self._grammars = runner, grammars
        self._progress: dict[str, _Progress] = {}
        self._constrained: dict[str, dict[str, Any]] = {}  # among the batch's requests
        self._metadata = None  # vLLM makes it anew whenever those change

    def __call__(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        batch, logits = self._runner.input_batch, kwargs["logits"]
        if batch.sampling_metadata is not self._metadata:
            self._note_requests(batch)
        if self._constrained:
            batch.update_async_output_token_ids()
            masks = TokenMasks.of(map(self._mask, batch.req_ids))
            masks.to(logits.device).apply_(logits, banned=-math.inf)

    def _note_requests(self, batch: Any) -> None:
        requests, self._metadata = self._runner.requests, batch.sampling_metadata
        extras = ((id, requests[id].sampling_params.extra_args) for id in batch.req_ids)
        self._constrained = {id: extra[_KEY] for id, extra in extras if _KEY in extra}
        self._progress = {id: own for id, own in self._progress.items() if id in requests}
        # Async scheduling leaves -1 for each sampled id unless asked, and asking makes each step
        # wait for the one before. So we ask only while it is needed, from this very step on.
        if self._constrained:
            batch.sampling_metadata.output_token_ids = batch.req_output_token_ids

    def _mask(self, id: str) -> bytes | None:
        if id not in self._constrained:
            return None
        sampled = self._runner.requests[id].output_token_ids
        if id not in self._progress or self._progress[id].read > len(sampled):
            matcher = self._grammars.matcher(Constraint.from_json(self._constrained[id]))
            self._progress[id] = _Progress(matcher)
        progress = self._progress[id]
        if -1 in (new := sampled[progress.read :]):
            raise RuntimeError("vLLM did not fill in the ids that a constrained request sampled")
        progress.matcher.advance(new)
        progress.read = len(sampled)
        return progress.matcher.mask()
