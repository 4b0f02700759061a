"""From a Hugging Face config to Megatron's."""

from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from transformers import PreTrainedConfig

from agentic_rl.trainers.settings import ComputeSettings
from agentic_rl.weights.architecture import expert_count, head_size


def transformer_config(
    hf: PreTrainedConfig, settings: ComputeSettings, rope_scaling: float
) -> TransformerConfig:
    return TransformerConfig(
        **_architecture(hf, rope_scaling),
        **(_experts(hf) if expert_count(hf) else {}),
        **_parallelism(settings),
        # They count only while `ForestGPT.set_recomputation` has it on.
        recompute_method="uniform",
        recompute_num_layers=1,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        params_dtype=settings.dtype,
        pipeline_dtype=settings.dtype,
        bf16=settings.dtype == torch.bfloat16,
        perform_initialization=False,
        # Megatron then divides by no count of its own: the loss weights hold the denominators.
        calculate_per_token_loss=True,
    )


def _architecture(hf: PreTrainedConfig, rope_scaling: float) -> dict[str, Any]:
    return {
        "num_layers": hf.num_hidden_layers,
        "hidden_size": hf.hidden_size,
        "ffn_hidden_size": hf.intermediate_size,
        "num_attention_heads": hf.num_attention_heads,
        "num_query_groups": hf.num_key_value_heads,
        "kv_channels": head_size(hf),
        # YaRN scales both queries and keys, which is the same as scaling their product.
        "softmax_scale": head_size(hf) ** -0.5 * rope_scaling**2,
        "normalization": "RMSNorm",
        "layernorm_epsilon": hf.rms_norm_eps,
        "qk_layernorm": hf.model_type in ("qwen3", "qwen3_moe"),
        "gated_linear_unit": True,
        "activation_func": torch.nn.functional.silu,
        "use_te_activation_func": True,  # only means that the spec supplies the activation
        "add_bias_linear": False,
        "add_qkv_bias": hf.model_type == "qwen2",
    }


def _experts(hf: PreTrainedConfig) -> dict[str, Any]:
    return {
        "num_moe_experts": expert_count(hf),
        "moe_ffn_hidden_size": hf.moe_intermediate_size,
        "moe_router_topk": hf.num_experts_per_tok,
        "moe_router_pre_softmax": not hf.norm_topk_prob,
        "moe_router_load_balancing_type": "none",
        "moe_token_dispatcher_type": "alltoall",  # the one that lets ranks differ in length
    }


def _parallelism(settings: ComputeSettings) -> dict[str, Any]:
    parallelism = settings.parallelism
    runs = parallelism.virtual_pipeline
    return {
        "tensor_model_parallel_size": parallelism.tensor,
        "sequence_parallel": parallelism.sequence,
        "context_parallel_size": parallelism.context,
        "pipeline_model_parallel_size": parallelism.pipeline,
        "virtual_pipeline_model_parallel_size": runs if runs > 1 else None,
        "expert_model_parallel_size": parallelism.expert,
        "expert_tensor_parallel_size": 1,
        # With two stages and virtual ones, batched sends silently mix up their tensors.
        "batch_p2p_comm": False,
    }
