"""The modules that go into Megatron's transformer layers."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import (
    TransformerBlockSubmodules,
    get_num_layers_to_build,
)
from torch import Tensor, nn

from agentic_rl.core.segments import Segments
from agentic_rl.devices.kernels import rms_norm, swiglu
from agentic_rl.trainers.megatron.context_parallel import attention_across_ranks
from agentic_rl.trainers.megatron.recompute import rederivable


@dataclass
class ForestParams(PackedSeqParams):
    """Megatron hands this argument to each layer's core attention untouched."""

    segments: Segments | None = None


def block_spec(config: TransformerConfig, vp_stage: int | None) -> TransformerBlockSubmodules:
    layer = get_gpt_layer_local_spec(config.num_moe_experts, normalization="RMSNorm")
    layer.submodules.input_layernorm = layer.submodules.pre_mlp_layernorm = _RMSNorm
    mlp = layer.submodules.mlp.submodules
    (mlp.experts.submodules if config.num_moe_experts else mlp).activation_func = _SwiGLU
    attention = layer.submodules.self_attention.submodules
    attention.core_attention = _ForestAttention
    if config.qk_layernorm:
        attention.q_layernorm = attention.k_layernorm = _RMSNorm
    layers = [layer] * get_num_layers_to_build(config, vp_stage)
    return TransformerBlockSubmodules(layers, layer_norm=_RMSNorm)


class _ForestAttention(nn.Module):
    def __init__(self, config: TransformerConfig, pg_collection: Any, **_: Any) -> None:
        super().__init__()
        self._scale, self._group = config.softmax_scale, pg_collection.cp

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, _mask: None, packed_seq_params: Any, **_: Any
    ) -> Tensor:
        q, k, v = q.squeeze(1), k.squeeze(1), v.squeeze(1)
        segments = packed_seq_params.segments
        output = attention_across_ranks(q, k, v, segments, self._scale, self._group)
        return output.flatten(1).unsqueeze(1)


class _RMSNorm(nn.Module):
    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(hidden_size, dtype=config.params_dtype))
        self._eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return rederivable(partial(rms_norm, weight=self.weight, eps=self._eps), x)


class _SwiGLU(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()

    def forward(self, gate_and_up: Tensor) -> Tensor:
        return rederivable(swiglu, gate_and_up)
