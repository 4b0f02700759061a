"""Decoding for any model, on its own cache: one with recurrent layers, say, or with images."""

import inspect
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from agentic_rl.samplers.backend import SamplerSettings
from agentic_rl.samplers.embedded.scheduler import Capacity, Generation
from agentic_rl.weights.hf_model import load_decoder
from agentic_rl.weights.images import ImageProcessor

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # by model and by release


class CohortDecoder:
    """Requests with the same prompt decode together, and other prompts wait.

    So nothing is padded, which recurrent layers would have to be trusted to ignore.
    """

    def __init__(self, folder: Path, settings: SamplerSettings, capacity: Capacity) -> None:
        self._device, self._most = settings.device.torch_device, capacity.max_running
        self.model = load_decoder(folder, settings.device, settings.dtype, None)
        taken = inspect.signature(self.model.forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in taken), _CACHE_NAMES[0])
        self._images = ImageProcessor(folder)
        self.computed_tokens = 0
        self.start_empty()

    def parameters(self) -> Iterator[tuple[str, Tensor]]:
        return self.model.named_parameters()

    def start_empty(self) -> None:
        self._waiting: list[Generation] = []
        self._cohort: list[Generation] = []
        self._row_of: dict[Generation, int] = {}  # in the cache
        self._cache: Any = None

    free = start_empty

    def add(self, generation: Generation) -> None:
        self._waiting.insert(0 if generation.urgent else len(self._waiting), generation)

    def remove(self, generation: Generation) -> None:
        (self._cohort if generation in self._cohort else self._waiting).remove(generation)

    @torch.inference_mode()
    def advance(self) -> tuple[list[Generation], Tensor | None]:
        if not self._cohort and not self._waiting:
            return [], None
        logits = self._decode() if self._cohort else self._read_prompt()
        return list(self._cohort), logits.float().clone()

    def _read_prompt(self) -> Tensor:
        first = self._waiting[0]
        alike = (g for g in self._waiting if (g.tokens, g.images) == (first.tokens, first.images))
        self._cohort = list(alike)[: self._most]
        self._row_of = dict.fromkeys(self._cohort, 0)
        self._waiting = [g for g in self._waiting if g not in self._row_of]
        for module in self.model.modules():
            if hasattr(module, "rope_deltas"):  # Qwen keeps the last prompt's positions
                module.rope_deltas = None
        ids, self._cache = torch.tensor([first.tokens], device=self._device), None
        logits = self._forward(ids, logits_to_keep=1, **self._images.inputs(first.images, ids))
        return logits.expand(len(self._cohort), -1)

    def _decode(self) -> Tensor:
        rows = [self._row_of[generation] for generation in self._cohort]
        if rows != list(range(max(self._row_of.values()) + 1)):
            self._cache.reorder_cache(torch.tensor(rows, device=self._device))
            self._row_of = {generation: row for row, generation in enumerate(self._cohort)}
        return self._forward(
            torch.tensor([g.tokens[-1:] for g in self._cohort], device=self._device)
        )

    def _forward(self, ids: Tensor, **inputs: Any) -> Tensor:
        output = self.model(
            input_ids=ids, use_cache=True, **{self._cache_name: self._cache}, **inputs
        )
        self._cache = next((output[name] for name in _CACHE_NAMES if name in output), None)
        if self._cache is None:
            raise ValueError(f"{type(self.model).__name__} returns no cache that is known here")
        self.computed_tokens += ids.numel()
        return output.logits[:, -1]
