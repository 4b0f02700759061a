"""A layout as the `args` that Megatron keeps in each file, and back."""

from argparse import Namespace
from collections.abc import Iterable
from typing import Any

from transformers import AutoConfig, PreTrainedConfig

from agentic_rl.compat.mindspeed.layout import CheckpointLayout
from agentic_rl.models.architecture import expert_count, feed_forward_width, head_size
from agentic_rl.models.context import context_limit
from agentic_rl.models.registry import family_of


def model_arguments(config: PreTrainedConfig) -> dict[str, Any]:
    """All that decides which tensors a model has, and how they are cut."""
    experts, family = expert_count(config), family_of(config)
    return {
        "num_layers": config.num_hidden_layers,
        "hidden_size": config.hidden_size,
        "num_attention_heads": config.num_attention_heads,
        "num_query_groups": config.num_key_value_heads,
        "kv_channels": head_size(config),
        "vocab_size": config.vocab_size,
        "untie_embeddings_and_output_weights": not config.tie_word_embeddings,
        "add_qkv_bias": family.has_qkv_bias,
        "qk_layernorm": family.has_qk_norm,
        "num_experts": experts or None,
        "moe_intermediate_size": config.moe_intermediate_size if experts else None,
        "ffn_hidden_size": feed_forward_width(config),
    }


def to_arguments(layout: CheckpointLayout) -> dict[str, Any]:
    runs, noops = len(layout.stages()) // layout.pipeline, layout.noop_layers
    return model_arguments(layout.config) | {
        "num_layers": layout.places,
        "group_query_attention": True,
        "normalization": "RMSNorm",
        "swiglu": True,
        "add_bias_linear": False,
        "position_embedding_type": "rope",
        "max_position_embeddings": context_limit(layout.config),
        "padded_vocab_size": layout.vocabulary,
        "tensor_model_parallel_size": layout.tensor,
        "pipeline_model_parallel_size": layout.pipeline,
        "expert_model_parallel_size": layout.expert,
        "virtual_pipeline_model_parallel_size": runs if runs > 1 else None,
        "num_layers_per_virtual_pipeline_stage": layout.layers_per_virtual_stage,
        "num_layer_list": ",".join(map(str, layout.layers_per_stage)) or None,
        "noop_layers": list(noops) or None,
        "moe_grouped_gemm": layout.grouped_experts,
        "moe_tp_extend_ep": layout.whole_experts,
        # Megatron's loader compares these two with its own, and fails if they are absent.
        "add_position_embedding": True,
        "data_parallel_random_init": False,
    }


def from_arguments(args: Namespace, config: PreTrainedConfig | None) -> CheckpointLayout:
    """Without the model's own config, the layout gets one that has only its sizes right."""
    optional = vars(args).get
    noops = _numbers(optional("noop_layers"))
    has_experts = bool(optional("num_experts"))
    return CheckpointLayout(
        config or sizes_config(args),
        vocabulary=args.padded_vocab_size,
        tensor=args.tensor_model_parallel_size,
        pipeline=args.pipeline_model_parallel_size,
        expert=optional("expert_model_parallel_size") or 1,
        layers_per_virtual_stage=optional("num_layers_per_virtual_pipeline_stage"),
        layers_per_stage=_numbers(optional("num_layer_list")),
        noop_layers=tuple(sorted(noops)),
        grouped_experts=has_experts and bool(optional("moe_grouped_gemm")),
        whole_experts=has_experts and bool(optional("moe_tp_extend_ep")),
    )


def sizes_config(args: Namespace) -> PreTrainedConfig:
    """The rest of `args` cannot be trusted: MindSpeed's converter leaves its default RoPE base."""
    optional, heads = vars(args).get, args.num_attention_heads
    family = (
        "qwen3" if optional("qk_layernorm") else "qwen2" if optional("add_qkv_bias") else "llama"
    )
    experts = {}
    if count := optional("num_experts"):
        width = optional("moe_intermediate_size") or args.ffn_hidden_size
        family, experts = "qwen3_moe", {"num_experts": count, "moe_intermediate_size": width}
    return AutoConfig.for_model(
        family,
        num_hidden_layers=args.num_layers - len(_numbers(optional("noop_layers"))),
        hidden_size=args.hidden_size,
        intermediate_size=args.ffn_hidden_size,
        num_attention_heads=heads,
        num_key_value_heads=args.num_query_groups if args.group_query_attention else heads,
        head_dim=optional("kv_channels") or args.hidden_size // heads,
        vocab_size=optional("vocab_size") or args.padded_vocab_size,
        tie_word_embeddings=not args.untie_embeddings_and_output_weights,
        max_position_embeddings=args.max_position_embeddings,
        **experts,
    )


def _numbers(value: str | Iterable[int] | None) -> tuple[int, ...]:
    """MindSpeed keeps these as they were typed, or as it parsed them."""
    return tuple(map(int, value.split(",") if isinstance(value, str) else value or ()))
