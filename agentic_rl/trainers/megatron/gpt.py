"""Megatron's GPTModel, built from a Hugging Face config and run over a prefix forest."""

from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from agentic_rl.core.segments import Segments
from agentic_rl.devices.attention import forest_attention
from agentic_rl.devices.kernels import rms_norm, swiglu
from agentic_rl.weights.architecture import head_size


class ForestGPT(GPTModel):
    def __init__(self, hf_config: Any, dtype: torch.dtype) -> None:
        # All supported families compute their frequencies as Llama does.
        rope = LlamaRotaryEmbedding(hf_config)
        config = _transformer_config(hf_config, dtype, rope.attention_scaling)
        super().__init__(
            config,
            _block_spec(config),
            vocab_size=hf_config.vocab_size,
            max_sequence_length=hf_config.max_position_embeddings,
            share_embeddings_and_output_weights=hf_config.tie_word_embeddings,
            position_embedding_type="none",
        )
        self.register_buffer("frequencies", rope.inv_freq.repeat(2), persistent=False)

    def forward(self, tokens: Tensor, positions: Tensor, segments: Segments) -> Tensor:
        """The final hidden state of each token.

        GPTModel's own forward ignores the positions under RoPE, and computes all the logits.
        """
        hidden: Tensor = self.decoder(
            hidden_states=self.embedding(tokens[None], position_ids=None),
            attention_mask=None,
            rotary_pos_emb=(positions[:, None] * self.frequencies)[:, None, None],
            packed_seq_params=_ForestParams(segments=segments),
        )
        return hidden.squeeze(1)

    def head_weight(self) -> Tensor:
        tied = self.share_embeddings_and_output_weights
        return self.shared_embedding_or_output_weight() if tied else self.output_layer.weight


@dataclass
class _ForestParams(PackedSeqParams):
    """Megatron hands this argument to each layer's core attention untouched."""

    segments: Segments | None = None


class _ForestAttention(nn.Module):
    def __init__(self, config: TransformerConfig, **_: Any) -> None:
        super().__init__()
        self._scale = config.softmax_scale

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, _mask: None, packed_seq_params: Any, **_: Any
    ) -> Tensor:
        q, k, v = q.squeeze(1), k.squeeze(1), v.squeeze(1)
        output = forest_attention(q, k, v, packed_seq_params.segments, self._scale)
        return output.flatten(1).unsqueeze(1)


class _RMSNorm(nn.Module):
    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(hidden_size, dtype=config.params_dtype))
        self._eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self._eps)


class _SwiGLU(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()

    def forward(self, gate_and_up: Tensor) -> Tensor:
        return swiglu(gate_and_up)


def _block_spec(config: TransformerConfig) -> TransformerBlockSubmodules:
    layer = get_gpt_layer_local_spec(normalization="RMSNorm")
    layer.submodules.input_layernorm = layer.submodules.pre_mlp_layernorm = _RMSNorm
    layer.submodules.mlp.submodules.activation_func = _SwiGLU
    attention = layer.submodules.self_attention.submodules
    attention.core_attention = _ForestAttention
    if config.qk_layernorm:
        attention.q_layernorm = attention.k_layernorm = _RMSNorm
    return TransformerBlockSubmodules([layer] * config.num_layers, layer_norm=_RMSNorm)


def _transformer_config(
    hf: PreTrainedConfig, dtype: torch.dtype, rope_scaling: float
) -> TransformerConfig:
    return TransformerConfig(
        num_layers=hf.num_hidden_layers,
        hidden_size=hf.hidden_size,
        ffn_hidden_size=hf.intermediate_size,
        num_attention_heads=hf.num_attention_heads,
        num_query_groups=hf.num_key_value_heads,
        kv_channels=head_size(hf),
        # YaRN scales both queries and keys, which is the same as scaling their product.
        softmax_scale=head_size(hf) ** -0.5 * rope_scaling**2,
        normalization="RMSNorm",
        layernorm_epsilon=hf.rms_norm_eps,
        qk_layernorm=hf.model_type == "qwen3",
        gated_linear_unit=True,
        activation_func=nn.functional.silu,
        use_te_activation_func=True,  # only means that the spec supplies the activation
        add_bias_linear=False,
        add_qkv_bias=hf.model_type == "qwen2",
        hidden_dropout=0.0,
        attention_dropout=0.0,
        params_dtype=dtype,
        bf16=dtype == torch.bfloat16,
        perform_initialization=False,
        # Megatron then divides by no count of its own: the loss weights hold the denominators.
        calculate_per_token_loss=True,
    )
