"""The gated delta nets of Qwen3.5 and Qwen3-Next in plain PyTorch, a token at a time.

vLLM keeps each request's convolution window and recurrent state in a block of its cache.
"""

import ctypes
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus
from vllm.forward_context import get_forward_context
from vllm.model_executor.custom_op import PluggableLayer
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.v1.attention.backend import AttentionMetadataBuilder
from vllm.v1.attention.backends.gdn_attn import GDNAttentionBackend
from vllm.v1.attention.backends.utils import mamba_get_block_table_tensor
from vllm.v1.worker import mamba_utils


def use_plain_delta_nets(*, has_vision: bool) -> None:
    PluggableLayer.register_oot(_PlainDeltaNet, QwenGatedDeltaNetAttention.__name__)
    mamba_utils.batch_memcpy = _copy_states
    if has_vision:  # Qwen3.5's encoder would take a Triton kernel wherever Triton is installed
        from vllm.model_executor.models import qwen3_vl

        qwen3_vl.HAS_TRITON = False


def _copy_states(sources: Tensor, targets: Tensor, sizes: Tensor) -> None:
    """vLLM moves a state out of a cached block by address, with a Triton kernel."""
    for copy in zip(targets.tolist(), sources.tolist(), sizes.tolist(), strict=True):
        ctypes.memmove(*copy)


class _Step(NamedTuple):
    """Each has a value for each request."""

    blocks: Tensor
    firsts: Tensor  # the place of its first token in this step
    lengths: Tensor
    is_new: Tensor  # its block then holds whatever was there before


class _StepBuilder(AttentionMetadataBuilder):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)  # vLLM declares it abstract

    def build(self, common_prefix_len: int, common_attn_metadata: Any, **_: Any) -> _Step:
        batch, mode = common_attn_metadata, self.vllm_config.cache_config.mamba_cache_mode
        bounds, totals = batch.query_start_loc.long(), batch.seq_lens
        table = batch.block_table_tensor
        blocks = mamba_get_block_table_tensor(table, totals, self.kv_cache_spec, mode)[:, 0]
        return _Step(blocks.long(), bounds[:-1], bounds.diff(), totals == bounds.diff())


class _Backend(GDNAttentionBackend):
    @staticmethod
    def get_builder_cls() -> type[_StepBuilder]:
        return _StepBuilder


class _PlainDeltaNet(QwenGatedDeltaNetAttention):
    """The projections and the norm are vLLM's own."""

    def get_attn_backend(self) -> type[_Backend]:
        return _Backend

    def _forward_core(self, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> None:
        if not (steps := get_forward_context().attn_metadata):  # it only steps for its peers
            return
        step, (windows, states) = steps[self.prefix], self.kv_cache
        windows = windows if is_conv_state_dim_first() else windows.mT
        windows[step.blocks[step.is_new]] = states[step.blocks[step.is_new]] = 0
        window, state = windows[step.blocks].float(), states[step.blocks].float()
        decay = (-self.A_log.float().exp() * softplus(a.float() + self.dt_bias)).exp()
        rate = b.float().sigmoid()
        for offset in range(int(step.lengths.max())):
            going = (step.lengths > offset).nonzero()[:, 0]
            tokens = step.firsts[going] + offset
            seen = torch.cat([window[going], mixed_qkv[tokens, :, None]], 2)
            q, k, v = self._by_head(silu((seen * self.conv1d.weight[:, 0]).sum(2)))
            # [requests, heads, value size, key size]
            own = state[going] * decay[tokens, :, None, None]
            own += rate[tokens, :, None, None] * (v - own @ k) * k.mT
            core_attn_out[tokens] = (own @ q)[..., 0].to(core_attn_out.dtype)
            window[going], state[going] = seen[..., 1:], own
        windows[step.blocks], states[step.blocks] = window.to(windows.dtype), state.to(states.dtype)

    def _by_head(self, qkv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values as columns: [tokens, value heads, head size, 1]."""
        qk, v = qkv.tensor_split([2 * self.key_dim // self.tp_size], 1)
        qk = qk.unflatten(1, (-1, self.head_k_dim, 1))
        qk = qk * (qk.square().sum(2, keepdim=True) + 1e-6).rsqrt()
        q, k = qk.repeat_interleave(self.num_v_heads // self.num_k_heads, 1).chunk(2, 1)
        return q * self.head_k_dim**-0.5, k, v.unflatten(1, (-1, self.head_v_dim, 1))
