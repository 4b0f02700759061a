"""Our draws in a vLLM worker. Its own makes a call for each request with a seed."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from agentic_rl.samplers.drawing import draw

SEED_KEY = "agentic_rl_seed"  # among a request's `extra_args`


class SeededDraw:
    """Stands in for the `forward` of vLLM's `TopKTopPSampler`."""

    def __init__(self, runner: Any, apply_filters: Callable[..., Tensor], *, pins: bool) -> None:
        self._runner, self._apply_filters, self._pins = runner, apply_filters, pins

    def __call__(
        self, logits: Tensor, generators: object, top_k: Tensor | None, top_p: Tensor | None
    ) -> tuple[Tensor, None]:
        requests = [self._runner.requests[id] for id in self._runner.input_batch.req_ids]
        seeds = [request.sampling_params.extra_args[SEED_KEY] for request in requests]
        # A chunked prefill throws draws away, so they are numbered by the tokens that were kept.
        positions = [len(request.output_token_ids) for request in requests]
        probs = self._apply_filters(logits, top_k, top_p).softmax(1, dtype=torch.float32)
        return draw(probs, seeds, positions, pins=self._pins), None
