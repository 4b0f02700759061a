"""Attention for one pass over the cache, in the form that transformers' models call."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from agentic_rl.core.segments import Segments
from agentic_rl.devices.attention import forest_attention
from agentic_rl.samplers.embedded.scheduler import Chunk

# This many generations decode together, reading the prefix they share once. Each also scores its
# mates' own keys and masks them, which is cheap only while memory, not arithmetic, is the limit.
_TILE_SIZE = 8


@dataclass(frozen=True)
class _Tile:
    slots: Tensor  # all that its generations attend to
    mask: Tensor  # [generations, slots], added to the scores

    @classmethod
    def of(cls, chunks: list[Chunk], like: Tensor) -> "_Tile":
        paths = [chunk.generation.slots for chunk in chunks]
        slots, columns = np.unique(np.concatenate(paths), return_inverse=True)
        mask = np.full((len(paths), len(slots)), -np.inf, np.float32)
        mask[np.repeat(np.arange(len(paths)), list(map(len, paths))), columns] = 0
        return cls(torch.from_numpy(slots).to(like.device), torch.from_numpy(mask).to(like))

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        k, v = (x.index_select(0, self.slots).transpose(0, 1)[None] for x in (keys, values))
        # The heads that share a key head become more queries of it.
        grouped = query.unflatten(1, (k.shape[1], -1)).transpose(0, 1)
        mask = self.mask.repeat_interleave(grouped.shape[2], dim=0)
        output = scaled_dot_product_attention(grouped.flatten(1, 2)[None], k, v, mask, scale=scale)
        return output[0].unflatten(1, grouped.shape[1:3]).transpose(0, 1).flatten(1, 2)


class CachePass:
    """The chunks of one forward pass, laid end to end: single tokens first, then longer runs."""

    def __init__(self, chunks: list[Chunk], cache: Tensor) -> None:
        """`cache` is [layers, key or value, slots, key heads, head size]."""
        singles = [chunk for chunk in chunks if chunk.length == 1]
        singles.sort(key=lambda chunk: chunk.generation.tokens)  # relatives become neighbours
        runs = [chunk for chunk in chunks if chunk.length > 1]
        places = [(c.generation, position) for c in singles + runs for position in c.positions]
        self.tokens, self.positions, self.slots = torch.tensor(
            [(g.tokens[position], position, g.slots[position]) for g, position in places],
            device=cache.device,
        ).T.contiguous()
        self._cache = cache
        self._tiles = [
            _Tile.of(singles[start : start + _TILE_SIZE], cache)
            for start in range(0, len(singles), _TILE_SIZE)
        ]
        self._runs = _segments(runs, cache.device) if runs else None

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float) -> Tensor:
        """All are [tokens, heads, head size]."""
        keys, values = self._cache[layer]
        keys.index_copy_(0, self.slots, key)
        values.index_copy_(0, self.slots, value)
        outputs = []
        for tile in self._tiles:
            outputs.append(tile.attend(query[: len(tile.mask)], keys, values, scale))
            query = query[len(tile.mask) :]
        if self._runs:
            outputs.append(forest_attention(query, keys, values, self._runs, scale))
        return torch.cat(outputs)


def _segments(runs: list[Chunk], device: torch.device) -> Segments:
    paths = [chunk.generation.slots for chunk in runs]
    key_index = torch.from_numpy(np.concatenate(paths)).to(device)
    return Segments([chunk.length for chunk in runs], list(map(len, paths)), key_index)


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
