"""Attention for one pass over the cache, in the form that transformers' models call."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from agentic_rl.core.segments import Segments
from agentic_rl.devices.attention import forest_attention
from agentic_rl.samplers.embedded.scheduler import Chunk

# This many generations decode together, reading the prefix they share once. Each also scores its
# mates' own keys and masks them, which is cheap only while memory, not arithmetic, is the limit.
_TILE_SIZE = 8
# So many tiles, padded to the longest, go through one call, which gives all threads work.
_STACK_SIZE = 4


@dataclass(frozen=True)
class _Stack:
    generations: int
    slots: Tensor  # [tiles, slots]: all that a tile's generations attend to
    mask: Tensor  # [tiles, 1, queries, slots], added to the scores

    @classmethod
    def of(cls, chunks: list[Chunk], heads_per_key: int, like: Tensor) -> "_Stack":
        paths = [chunk.generation.slots for chunk in chunks]
        tiles = [paths[start : start + _TILE_SIZE] for start in range(0, len(paths), _TILE_SIZE)]
        found = [np.unique(np.concatenate(tile), return_inverse=True) for tile in tiles]
        # Padding names a slot that is filled, as no mask hides a NaN.
        slots = np.full((len(tiles), max(len(own) for own, _ in found)), paths[0][0])
        mask = np.full((len(tiles), len(tiles[0]), slots.shape[1]), -np.inf, np.float32)
        for number, (tile, (own, columns)) in enumerate(zip(tiles, found, strict=True)):
            slots[number, : len(own)] = own
            mask[number, np.repeat(np.arange(len(tile)), list(map(len, tile))), columns] = 0
        mask[-1, len(tiles[-1]) :] = 0
        by_head = torch.from_numpy(mask).to(like).repeat_interleave(heads_per_key, dim=1)
        return cls(len(paths), torch.from_numpy(slots).to(like.device), by_head[:, None])

    def attend(self, query: Tensor, cache: Tensor, scale: float) -> Tensor:
        gathered = cache.index_select(0, self.slots.flatten()).unflatten(0, self.slots.shape)
        k, v = gathered.permute(2, 0, 3, 1, 4)
        tiles, key_heads, _, size = k.shape
        if missing := -len(query) % _TILE_SIZE * (tiles > 1):
            query = pad(query, (0, 0, 0, 0, 0, missing))
        # The heads that share a key head become more queries of it.
        q = query.reshape(tiles, len(query) // tiles, key_heads, -1, size).transpose(1, 2)
        output = scaled_dot_product_attention(q.flatten(2, 3), k, v, self.mask, scale=scale)
        return (
            output.unflatten(2, q.shape[2:4])
            .transpose(1, 2)
            .reshape(query.shape)[: self.generations]
        )


class CachePass:
    """The chunks of one forward pass, laid end to end: single tokens first, then longer runs."""

    def __init__(self, chunks: list[Chunk], cache: Tensor, heads: int) -> None:
        """`cache` is [layers, slots, key or value, key heads, head size]."""
        chunks = sorted(chunks, key=lambda c: c.generation.tokens)  # relatives become neighbours
        singles = [chunk for chunk in chunks if chunk.length == 1]
        runs = [chunk for chunk in chunks if chunk.length > 1]
        places = [(c.generation, position) for c in singles + runs for position in c.positions]
        self.tokens, self.positions, self.slots = torch.tensor(
            [(g.tokens[position], position, g.slots[position]) for g, position in places],
            device=cache.device,
        ).T.contiguous()
        self._cache = cache
        most = _STACK_SIZE * _TILE_SIZE
        self._stacks = [
            _Stack.of(singles[start : start + most], heads // cache.shape[3], cache)
            for start in range(0, len(singles), most)
        ]
        self._runs = _segments(runs, cache.device) if runs else None

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """All are [tokens, heads, head size]."""
        if missing := key.shape[-1] - (size := value.shape[-1]):  # the cache has one size for both
            return self.attend(layer, query, key, pad(value, (0, missing)), scale)[..., :size]
        cache = self._cache[layer].index_copy_(0, self.slots, torch.stack([key, value], dim=1))
        outputs = []
        for stack in self._stacks:
            outputs.append(stack.attend(query[: stack.generations], cache, scale))
            query = query[stack.generations :]
        if self._runs:
            outputs.append(forest_attention(query, cache[:, 0], cache[:, 1], self._runs, scale))
        return torch.cat(outputs)


def _segments(runs: list[Chunk], device: torch.device) -> Segments:
    paths = [np.array(chunk.generation.slots) for chunk in runs]
    return Segments.of_cache([chunk.length for chunk in runs], paths).to(device)


def cached_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    scaling: float,
    cache_pass: CachePass,
    **_: Any,
) -> tuple[Tensor, None]:
    q, k, v = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    return cache_pass.attend(module.layer_idx, q, k, v, scaling)[None], None
