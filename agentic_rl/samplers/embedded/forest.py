"""Decoding with continuous batching, over a cache in which equal prefixes are one."""

import itertools
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor
from transformers import AttentionInterface

from agentic_rl.core.routes import Routes
from agentic_rl.models.architecture import head_size
from agentic_rl.models.registry import family_of
from agentic_rl.samplers.backend import CACHE_SHARE, SamplerSettings
from agentic_rl.samplers.embedded.attention import CachePass, cached_attention
from agentic_rl.samplers.embedded.routes import RouteCache
from agentic_rl.samplers.embedded.scheduler import ROOT, Capacity, Chunk, Generation, Scheduler
from agentic_rl.samplers.routes import first_wanted, routes_of
from agentic_rl.weights.hf_model import load_decoder

_ATTENTION = "agentic_rl_cached"
_EXPERT_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


class ForestDecoder:
    def __init__(self, folder: Path, settings: SamplerSettings, capacity: Capacity) -> None:
        self._settings, self._capacity = settings, capacity
        AttentionInterface.register(_ATTENTION, cached_attention)
        self.model = load_decoder(folder, settings.device, settings.dtype, _ATTENTION)
        self._routes = RouteCache(self.model) if settings.gives_routes else None
        self._own_roots = itertools.count(ROOT - 1, -1)
        self.computed_tokens = 0
        self.start_empty()

    def parameters(self) -> Iterator[tuple[str, Tensor]]:
        """Each tensor once, with each expert apart. A tied head goes by the embedding's name."""
        family = family_of(self.model.config)
        for name, parameter in self.model.named_parameters():
            module, _, fused = name.rpartition(".")
            if not module.endswith(".experts"):
                yield family.stored_name(name), parameter
                continue
            parts = _EXPERT_PARTS[fused]  # in memory, a layer's experts share two tensors
            for expert, matrix in enumerate(parameter):
                for part, view in zip(parts, matrix.chunk(len(parts)), strict=True):
                    yield family.stored_name(f"{module}.{expert}.{part}.weight"), view
        yield from ((name, self.model.get_buffer(name)) for name in family.expert_biases)

    def start_empty(self) -> None:
        settings, capacity = self._settings, self._capacity
        self.free()  # so that the old cache and the new never exist together
        keys_and_values = len(self._keys_values) * self._keys_values.shape[2:].numel()
        bytes_per_token = (keys_and_values + self._hidden.shape[1]) * self._hidden.itemsize
        fitting = settings.device.memory_bytes() * CACHE_SHARE / bytes_per_token
        slots = max(capacity.cache_tokens or int(fitting), settings.context_tokens)
        self._allocate(slots)
        self._scheduler = Scheduler(slots, capacity.step_tokens, capacity.max_running)

    def free(self) -> None:
        self._allocate(0)

    def add(self, generation: Generation) -> None:
        generation.slots = []
        if not self._settings.config.share_prefixes:
            generation.root = next(self._own_roots)
        self._scheduler.add(generation)

    def remove(self, generation: Generation) -> None:
        self._scheduler.remove(generation)

    def routes(self, generation: Generation, version: int) -> Routes | None:
        """Returns the routes of a generation that has ended, and still has its slots.

        The latest weights filled them all.
        """
        if not self._routes:
            return None
        prompt_tokens = len(generation.tokens) - len(generation.logprobs)
        start = first_wanted(generation.known_routes, version, prompt_tokens)
        return routes_of(generation.tokens, start, self._routes[generation.slots[start:]], version)

    def advance(self) -> tuple[list[Generation], Tensor | None]:
        """Runs a step. Returns the generations whose next token is due, and their logits."""
        if chunks := self._scheduler.next_chunks():
            self._read(chunks)
            self.computed_tokens += sum(chunk.length for chunk in chunks)
        ready = [generation for generation in self._scheduler.running if generation.is_read]
        last_slots = [generation.slots[-1] for generation in ready]
        return ready, self._logits_after(last_slots) if ready else None

    def _allocate(self, slots: int) -> None:
        """Replace the cache by an empty one of this size."""
        config, like = self.model.config, self.model.lm_head.weight
        shape = (config.num_hidden_layers, slots, 2, config.num_key_value_heads, head_size(config))
        self._keys_values = like.new_empty(shape)
        # Kept too, so that a prompt that is wholly cached needs no pass at all.
        self._hidden = like.new_empty(slots, config.hidden_size)
        if self._routes:
            self._routes.allocate(slots)

    @torch.inference_mode()
    def _read(self, chunks: list[Chunk]) -> None:
        cache_pass = CachePass(chunks, self._keys_values, self.model.config.num_attention_heads)
        output = self.model.model(
            input_ids=cache_pass.tokens[None],
            position_ids=cache_pass.positions[None],
            use_cache=False,
            cache_pass=cache_pass,
        )
        self._hidden[cache_pass.slots] = output.last_hidden_state[0]
        if self._routes:
            self._routes.keep(cache_pass.slots)

    @torch.inference_mode()
    def _logits_after(self, slots: list[int]) -> Tensor:
        distinct = {slot: row for row, slot in enumerate(dict.fromkeys(slots))}
        logits: Tensor = self.model.lm_head(self._hidden[list(distinct)]).float()
        return logits if len(distinct) == len(slots) else logits[[distinct[s] for s in slots]]
