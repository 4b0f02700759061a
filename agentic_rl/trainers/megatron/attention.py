"""Attention over a prefix forest in Megatron's layers: the usual kind, and latent attention."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from agentic_rl.batching.forest import ForestRoutes
from agentic_rl.core.segments import Segments
from agentic_rl.devices.kernels import rotate
from agentic_rl.models.family import ModelFamily
from agentic_rl.trainers.megatron.context_parallel import attention_across_ranks

_LATENT_EPS = 1e-6  # transformers gives the latents' norms this one, whatever the config says


@dataclass
class ForestParams(PackedSeqParams):
    """Megatron hands this argument to each layer's core attention untouched."""

    segments: Segments | None = None
    rotation: tuple[Tensor, Tensor] | None = None
    routes: ForestRoutes | None = None  # of the tokens that this rank's routers see


class Rotary(nn.Module):
    """Megatron's own numbers the tokens in order, and takes the sines anew in every layer."""

    frequencies: Tensor

    def __init__(self, family: ModelFamily, dtype: torch.dtype) -> None:
        super().__init__()
        rope, size, self._dtype = family.config.rope_parameters, family.rotary_size, dtype
        if rope["rope_type"] == "default":
            exponents = torch.arange(0, size, 2, dtype=torch.float32) / size
            frequencies, self._scale = 1.0 / rope["rope_theta"] ** exponents, 1.0
        else:
            frequencies, self._scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](family.config)
        self.register_buffer("frequencies", frequencies.repeat(2), persistent=False)

    def forward(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The cosines and sines, each [tokens, 1, rotary size]."""
        angles = (positions[:, None] * self.frequencies)[:, None]
        cos, sin = ((x * self._scale).to(self._dtype) for x in (angles.cos(), angles.sin()))
        return cos, sin


class ForestAttention(nn.Module):
    """Takes [tokens, 1, heads, head size], with queries and keys not yet rotated."""

    def __init__(self, config: TransformerConfig, pg_collection: Any, **_: Any) -> None:
        super().__init__()
        self._scale = config.softmax_scale or config.kv_channels**-0.5
        self._group = pg_collection.cp

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, _mask: None, packed_seq_params: Any, **_: Any
    ) -> Tensor:
        q, k = (rotate(x.squeeze(1), *packed_seq_params.rotation) for x in (q, k))
        segments = packed_seq_params.segments
        output = attention_across_ranks(q, k, v.squeeze(1), segments, self._scale, self._group)
        return output.flatten(1).unsqueeze(1)


class LatentAttention(nn.Module):
    """Multi-head latent attention (arXiv 2405.04434), with the tensors of Megatron's own.

    That one takes no positions. Here each tensor-parallel rank makes the latents of its own tokens,
    so only latents are gathered.
    """

    def __init__(
        self,
        config: TransformerConfig,
        hf: PreTrainedConfig,
        norm: type[nn.Module],
        pg_collection: Any,
        **_: Any,
    ) -> None:
        super().__init__()
        self._hf, self._group = hf, pg_collection.tp
        hidden, heads, rank = hf.hidden_size, hf.num_attention_heads, hf.kv_lora_rank
        split = {"config": config, "init_method": config.init_method, "bias": False}
        by_head = partial(tensor_parallel.ColumnParallelLinear, **split)
        whole = partial(nn.Linear, hidden, bias=False, dtype=config.params_dtype)
        if hf.q_lora_rank is None:
            self.linear_q_proj = by_head(hidden, heads * config.kv_channels)
        else:
            self.linear_q_down_proj = whole(hf.q_lora_rank)
            self.q_layernorm = norm(config, hf.q_lora_rank, _LATENT_EPS)
            self.linear_q_up_proj = by_head(hf.q_lora_rank, heads * config.kv_channels)
        self.linear_kv_down_proj = whole(rank + hf.qk_rope_head_dim)
        self.kv_layernorm = norm(config, rank, _LATENT_EPS)
        self.linear_kv_up_proj = by_head(rank, heads * (hf.qk_nope_head_dim + hf.v_head_dim))
        self.core_attention = ForestAttention(config, pg_collection)
        self.linear_proj = tensor_parallel.RowParallelLinear(
            heads * hf.v_head_dim, hidden, input_is_parallel=True, skip_bias_add=True, **split
        )

    def forward(self, hidden: Tensor, packed_seq_params: Any, **_: Any) -> tuple[Tensor, None]:
        q, (k, v) = self._queries(hidden), self._keys_and_values(hidden)
        output, _bias = self.linear_proj(self.core_attention(q, k, v, None, packed_seq_params))
        return output, None

    def _queries(self, hidden: Tensor) -> Tensor:
        if self._hf.q_lora_rank is None:
            q, _ = self.linear_q_proj(hidden)
        else:
            q, _ = self.linear_q_up_proj(self.q_layernorm(self.linear_q_down_proj(hidden)))
        return self._rotary_first(
            *_by_head(q, self._hf.qk_nope_head_dim, self._hf.qk_rope_head_dim)
        )

    def _keys_and_values(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        hf = self._hf
        sizes = [hf.kv_lora_rank, hf.qk_rope_head_dim]
        latent, rotary = self.linear_kv_down_proj(hidden).split(sizes, dim=-1)
        expanded, _ = self.linear_kv_up_proj(self.kv_layernorm(latent.contiguous()))
        plain, v = _by_head(expanded, hf.qk_nope_head_dim, hf.v_head_dim)
        rotary = tensor_parallel.gather_from_sequence_parallel_region(rotary, group=self._group)
        return self._rotary_first(plain, rotary[:, :, None].expand(*plain.shape[:3], -1)), v

    def _rotary_first(self, plain: Tensor, rotary: Tensor) -> Tensor:
        """Orders a head as `rotate` takes it. Scores stay the same, as keys and queries agree."""
        halves = (rotary[..., 0::2], rotary[..., 1::2]) if self._hf.rope_interleave else (rotary,)
        return torch.cat([*halves, plain], dim=-1)


def _by_head(x: Tensor, first: int, second: int) -> tuple[Tensor, ...]:
    return x.unflatten(-1, (-1, first + second)).split([first, second], dim=-1)
