"""Decoding with continuous batching, over a cache in which equal prefixes are one."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from torch import Tensor

from agentic_rl.samplers.embedded.generation import Generation
from agentic_rl.samplers.embedded.model import CachedModel
from agentic_rl.samplers.embedded.prefix_cache import ROOT
from agentic_rl.samplers.embedded.scheduler import Scheduler
from agentic_rl.samplers.settings import EMBEDDED_CACHE_SHARE, EmbeddedSettings


class ForestDecoder:
    def __init__(self, folder: Path, settings: EmbeddedSettings) -> None:
        self._settings = settings
        self._model = CachedModel(folder, settings.device, settings.dtype)
        self._own_roots = itertools.count(ROOT - 1, -1)
        self.computed_tokens = 0
        self.start_empty()

    def parameters(self) -> Iterator[tuple[str, Tensor]]:
        return self._model.parameters()

    def start_empty(self) -> None:
        settings = self._settings
        share = settings.device.memory_bytes() * EMBEDDED_CACHE_SHARE
        fitting = share / self._model.bytes_per_token
        slots = max(settings.cache_tokens or int(fitting), settings.context_tokens)
        self.free()  # so that the old cache and the new never exist together
        self._model.allocate(slots)
        self._scheduler = Scheduler(slots, settings.step_tokens, settings.max_running)

    def free(self) -> None:
        self._model.allocate(0)

    def add(self, generation: Generation) -> None:
        generation.slots = []
        if not self._settings.shares_prefixes:
            generation.root = next(self._own_roots)
        self._scheduler.add(generation)

    def remove(self, generation: Generation) -> None:
        self._scheduler.remove(generation)

    def advance(self) -> tuple[list[Generation], Tensor | None]:
        """Those whose next token can be chosen now, and their logits."""
        if chunks := self._scheduler.next_chunks():
            self._model.read(chunks)
            self.computed_tokens += sum(chunk.length for chunk in chunks)
        ready = [generation for generation in self._scheduler.running if generation.is_read]
        last_slots = [generation.slots[-1] for generation in ready]
        return ready, self._model.logits_after(last_slots) if ready else None
