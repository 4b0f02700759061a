"""vLLM's paged attention and fused experts, in plain PyTorch."""

import inspect
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod
from vllm.model_executor.layers.fused_moe.router.grouped_topk_router import grouped_topk
from vllm.v1.attention.backend import AttentionBackend, AttentionImpl, AttentionMetadataBuilder

from agentic_rl.core.segments import Segments
from agentic_rl.devices.attention import forest_attention
from agentic_rl.devices.kernels import swiglu


def cache_slots(blocks: Tensor, block_size: int, requests: Tensor, positions: Tensor) -> Tensor:
    """Where each (request, position) is kept. `blocks` has a row of block numbers a request."""
    return blocks[requests, positions // block_size].long() * block_size + positions % block_size


@dataclass(frozen=True)
class Step:
    new_slots: Tensor
    segments: Segments


class StepBuilder(AttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)  # vLLM declares it abstract

    def build(self, common_prefix_len: int, common_attn_metadata: Any, **_: Any) -> Step:
        batch = common_attn_metadata
        query_lengths = batch.query_start_loc[: batch.num_reqs + 1].diff().tolist()
        key_lengths = batch.seq_lens[: batch.num_reqs].long()
        requests = torch.repeat_interleave(key_lengths)
        positions = torch.cat([torch.arange(length) for length in key_lengths.tolist()])
        block_size = self.kv_cache_spec.block_size
        slots = cache_slots(batch.block_table_tensor, block_size, requests, positions)
        paths = [path.numpy() for path in slots.split(key_lengths.tolist())]
        segments = Segments.of_cache(query_lengths, paths)
        return Step(batch.slot_mapping[: batch.num_actual_tokens], segments)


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
        step: Step | None,
        output: Tensor,
        **_: Any,
    ) -> Tensor:
        if step is None:  # an engine with no requests, which steps for its peers
            return output.zero_()
        keys, values = kv_cache.flatten(0, 1).unbind(1)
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
    def get_builder_cls() -> type[StepBuilder]:
        return StepBuilder

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, **_: Any
    ) -> tuple[int, ...]:
        # A block is in one piece, as recurrent layers keep their states in the same memory.
        return num_blocks, block_size, 2, num_kv_heads, head_size


class PlainExperts(UnquantizedFusedMoEMethod):
    """A worker holds a slice of each expert or some whole ones, and vLLM sums their results."""

    @property
    def is_monolithic(self) -> bool:
        return True  # so that it routes too: vLLM's router is a compiled kernel

    def apply_monolithic(self, layer: Any, x: Tensor, router_logits: Tensor, **_: Any) -> Tensor:
        shares, chosen = inspect.unwrap(grouped_topk)(  # without torch.compile
            x,
            router_logits.float(),
            layer.top_k,
            layer.renormalize,
            layer.num_expert_group or 1,
            layer.topk_group or 1,
            layer.scoring_func,
            layer.routed_scaling_factor,
            layer.e_score_correction_bias,
        )
        if record := layer.router.capture_fn:  # as vLLM's router would
            record(chosen)
        output = torch.zeros_like(x)
        if layer.expert_map is not None:
            chosen = layer.expert_map[chosen]  # -1 for another worker's
        for expert in chosen[chosen >= 0].unique().tolist():
            tokens, place = torch.where(chosen == expert)
            result = swiglu(x[tokens] @ layer.w13_weight[expert].T) @ layer.w2_weight[expert].T
            output.index_add_(0, tokens, result * shares[tokens, place, None].to(x.dtype))
        return output
