"""Our draws in a vLLM worker. Its own makes a call for each request with a seed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from agentic_rl.samplers.drawing import draw

# Among a request's `extra_args`: its reply's seed, and the tokens that the reply already has.
SEED_KEY, DRAWN_KEY = "agentic_rl_seed", "agentic_rl_drawn"


class SeededDraw:
    """Stands in for the `forward` of vLLM's `TopKTopPSampler`."""

    def __init__(self, runner: Any, apply_filters: Callable[..., Tensor], *, pins: bool) -> None:
        self._runner, self._apply_filters, self._pins = runner, apply_filters, pins

    def __call__(
        self, logits: Tensor, generators: object, top_k: Tensor | None, top_p: Tensor | None
    ) -> tuple[Tensor, None]:
        requests = [self._runner.requests[id] for id in self._runner.input_batch.req_ids]
        extras = [request.sampling_params.extra_args for request in requests]
        seeds = [extra[SEED_KEY] for extra in extras]
        # A chunked prefill throws draws away, so they are numbered by the tokens that were kept.
        positions = [
            e[DRAWN_KEY] + len(r.output_token_ids) for e, r in zip(extras, requests, strict=True)
        ]
        probs = self._apply_filters(logits, top_k, top_p).softmax(1, dtype=torch.float32)
        return draw(probs, seeds, positions, pins=self._pins), None
