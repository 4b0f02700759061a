"""DeepSeek's latent attention (MLA) in plain PyTorch.

Every token takes vLLM's path for decoding, in which all heads attend to the cached latents.
"""

from typing import Any

import torch
from torch import Tensor

from agentic_rl.devices.attention import forest_attention
from agentic_rl.devices.vllm_cpu.layers import PagedAttention, Step, StepBuilder


class _LatentStep:
    """Has the names that vLLM's layer reads."""

    num_prefills = 0

    def __init__(self, step: Step, requests: int) -> None:
        self.decode, self.num_decodes = step, requests
        self.num_actual_tokens = self.num_decode_tokens = len(step.new_slots)


class _LatentStepBuilder(StepBuilder):
    def build(self, common_prefix_len: int, common_attn_metadata: Any, **_: Any) -> Any:
        step = super().build(common_prefix_len, common_attn_metadata)
        return _LatentStep(step, common_attn_metadata.num_reqs)


class _AttendToLatents:
    dcp_world_size = 1

    def __init__(self, scale: float, kv_lora_rank: int, **_: Any) -> None:
        self.scale, self._rank = scale, kv_lora_rank

    def do_kv_cache_update(
        self, latents: Tensor, rotary_keys: Tensor, cache: Tensor, slots: Tensor | None, *_: Any
    ) -> None:
        if slots is not None:
            is_real = slots >= 0  # an engine that only steps for its peers has none
            entries = torch.cat([latents, rotary_keys.flatten(1)], 1)
            cache.flatten(0, 1).index_copy_(0, slots[is_real], entries[is_real])

    def forward_mqa(
        self, query: tuple[Tensor, Tensor], cache: Tensor, step: _LatentStep, layer: Any
    ) -> tuple[Tensor, None]:
        keys, segments = cache.flatten(0, 1)[:, None], step.decode.segments
        mixed = forest_attention(torch.cat(query, 2), keys, keys, segments, self.scale)
        return mixed[..., : self._rank].contiguous(), None


class LatentAttention(PagedAttention):
    @classmethod
    def is_mla(cls) -> bool:
        return True

    @staticmethod
    def get_impl_cls() -> Any:
        return _AttendToLatents

    @staticmethod
    def get_builder_cls() -> type[_LatentStepBuilder]:
        return _LatentStepBuilder

    @staticmethod
    def get_kv_cache_shape(
        num_blocks: int, block_size: int, num_kv_heads: int, head_size: int, **_: Any
    ) -> tuple[int, ...]:
        return num_blocks, block_size, head_size


class NoPrefill:
    """Each layer makes a kernel for prompts, and vLLM's own all need a GPU."""

    def __init__(self, **_: Any) -> None:
        pass
