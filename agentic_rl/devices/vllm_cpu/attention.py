"""Attention over vLLM's paged cache: each request is one segment of a forest."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionMetadataBuilder

from agentic_rl.core.segments import Segments
from agentic_rl.devices.attention import forest_attention


def cache_slots(blocks: Tensor, block_size: int, requests: Tensor, positions: Tensor) -> Tensor:
    """Where each (request, position) is kept. `blocks` has a row of block numbers a request."""
    return blocks[requests, positions // block_size].long() * block_size + positions % block_size


@dataclass(frozen=True)
class _Step:
    new_slots: Tensor
    segments: Segments


class _StepBuilder(AttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)  # vLLM declares it abstract

    def build(self, common_prefix_len: int, common_attn_metadata: Any, **_: Any) -> _Step:
        batch = common_attn_metadata
        query_lengths = batch.query_start_loc[: batch.num_reqs + 1].diff().tolist()
        key_lengths = batch.seq_lens[: batch.num_reqs].long()
        requests = torch.repeat_interleave(key_lengths)
        positions = torch.cat([torch.arange(length) for length in key_lengths.tolist()])
        block_size = self.kv_cache_spec.block_size
        slots = cache_slots(batch.block_table_tensor, block_size, requests, positions)
        paths = [path.numpy() for path in slots.split(key_lengths.tolist())]
        segments = Segments.of_cache(query_lengths, paths)
        return _Step(batch.slot_mapping[: batch.num_actual_tokens], segments)


class _Attend(AttentionImpl):
    """Causal attention only; `read_architecture` refuses models that need more."""

    def __init__(
        self, num_heads: int, head_size: int, scale: float, num_kv_heads: int, *_: Any, **__: Any
    ) -> None:
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads
        self.head_size, self.scale = head_size, scale

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        step: _Step,
        output: Tensor,
        **_: Any,
    ) -> Tensor:
        keys, values = kv_cache.flatten(1, 2)
        keys.index_copy_(0, step.new_slots, key)
        values.index_copy_(0, step.new_slots, value)
        return output.copy_(forest_attention(query, keys, values, step.segments, self.scale))


class PagedAttention(AttentionBackend):
    supported_dtypes: ClassVar[list[torch.dtype]] = [torch.float32, torch.bfloat16]

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[_Attend]:
        return _Attend

    @staticmethod
    def get_builder_cls() -> type[_StepBuilder]:
        return _StepBuilder

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, **_: Any
    ) -> tuple[int, ...]:
        return 2, num_blocks, block_size, num_kv_heads, head_size
