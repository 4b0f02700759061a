"""Megatron's transformer layers: their config, and the modules that go into them."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.moe.experts import SequentialMLP
from megatron.core.transformer.transformer_block import (
    TransformerBlockSubmodules,
    get_num_layers_to_build,
)
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from agentic_rl.core.parallelism import Parallelism
from agentic_rl.devices.grouped import grouped_linear
from agentic_rl.devices.kernels import rms_norm, swiglu
from agentic_rl.models.family import ModelFamily
from agentic_rl.models.mcore_layout import parallel_sizes
from agentic_rl.models.stages import layer_counts
from agentic_rl.trainers.backend import TrainerSettings
from agentic_rl.trainers.megatron.attention import ForestAttention, LatentAttention

_Recipe = Callable[[], Tensor]


def transformer_config(family: ModelFamily, settings: TrainerSettings) -> TransformerConfig:
    layers = family.config.num_hidden_layers
    return TransformerConfig(
        **family.mcore_config(),
        **parallel_sizes(settings.parallelism),
        pipeline_model_parallel_layout=_pipeline_layout(layers, settings.parallelism),
        sequence_parallel=settings.parallelism.sequence,
        # With two stages and virtual ones, batched sends silently mix up their tensors.
        batch_p2p_comm=False,
        use_te_activation_func=True,  # only means that the spec supplies the activation
        moe_router_dtype="fp32",  # in bfloat16, close scores tie, and tokens get other experts
        moe_router_load_balancing_type="none",
        moe_token_dispatcher_type="alltoall",  # the one that lets ranks differ in length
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


def _pipeline_layout(layers: int, parallelism: Parallelism) -> list[list[str]] | None:
    if parallelism.pipeline == 1:
        return None
    counts = layer_counts(layers, parallelism.pipeline * parallelism.virtual_pipeline)
    first, *between, last = (["decoder"] * count for count in counts)
    return [["embedding", *first], *between, [*last, "loss"]]


def block_spec(
    family: ModelFamily, config: TransformerConfig, vp_stage: int | None
) -> TransformerBlockSubmodules:
    first = get_transformer_layer_offset(config, vp_stage)
    own = range(first, first + get_num_layers_to_build(config, vp_stage))
    layers = [_layer_spec(family, config, is_dense=n < family.dense_layers) for n in own]
    return TransformerBlockSubmodules(layers, layer_norm=_RMSNorm)


def _layer_spec(family: ModelFamily, config: TransformerConfig, *, is_dense: bool) -> ModuleSpec:
    experts = None if is_dense else config.num_moe_experts
    layer = get_gpt_layer_local_spec(experts, normalization="RMSNorm")
    parts, mlp = layer.submodules, layer.submodules.mlp.submodules
    parts.input_layernorm = parts.pre_mlp_layernorm = _RMSNorm
    for block in [mlp] if is_dense else [mlp.experts.submodules, mlp.shared_experts.submodules]:
        block.activation_func = _SwiGLU
    if not is_dense:
        mlp.experts.module = _GroupedExperts
    attention = parts.self_attention.submodules
    attention.core_attention = ForestAttention
    if config.qk_layernorm:
        attention.q_layernorm = attention.k_layernorm = _HeadNorm
    if family.has_latent_attention:
        parts.self_attention = ModuleSpec(LatentAttention, {"hf": family.config, "norm": _RMSNorm})
    return layer


class _RMSNorm(nn.Module):
    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(hidden_size, dtype=config.params_dtype))
        self._eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return rederivable(partial(rms_norm, weight=self.weight, eps=self._eps), x)


class _HeadNorm(_RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        # As a view it would keep the fused product alive, which may be that of all the ranks.
        return super().forward(x.contiguous())


class _SwiGLU(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()

    def forward(self, gate_and_up: Tensor) -> Tensor:
        return rederivable(swiglu, gate_and_up)


class _GroupedExperts(SequentialMLP):
    """Keeps each expert's own parameters, which Megatron's grouped layer would merge."""

    def forward(self, x: Tensor, counts: Tensor, probs: Tensor) -> tuple[Tensor, None]:
        experts, sizes = self.local_experts, counts.tolist()
        gate_and_up = grouped_linear(x, [expert.linear_fc1.weight for expert in experts], sizes)
        weighted = rederivable(swiglu, gate_and_up) * probs.to(x.dtype)[:, None]
        return grouped_linear(
            weighted, [expert.linear_fc2.weight for expert in experts], sizes
        ), None

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Module]]:
        """Megatron fills its buffers in the reverse of this order: like matrices end to end."""
        modules = reversed(list(super().named_modules(*args, **kwargs)))
        return iter(sorted(modules, key=lambda pair: pair[0].endswith("linear_fc2")))


def rederivable(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    output, kept = function(x), x.detach()
    if output.requires_grad:
        vars(output)["recipe"] = output._version, lambda: function(kept)
    return output


def rederiving() -> saved_tensors_hooks:
    """Inside this, autograd keeps the recipe of a `rederivable` in its place."""
    return saved_tensors_hooks(_pack, _unpack)


def _pack(tensor: Tensor) -> _Recipe:
    base = tensor._base  # Megatron's linear layers may keep an alias
    source = base if base is not None and _geometry(base) == _geometry(tensor) else tensor
    version, recipe = vars(source).get("recipe", (None, None))
    kept = tensor.detach()
    return recipe if version == tensor._version else lambda: kept


@torch.no_grad()
def _unpack(recipe: _Recipe) -> Tensor:
    return recipe()


def _geometry(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()
