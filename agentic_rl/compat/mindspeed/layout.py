"""Which rank's file holds which part of which tensor, and the `args` that record this."""

from argparse import Namespace
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise, product
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig

from agentic_rl.errors import UserError
from agentic_rl.models.architecture import expert_count, feed_forward_width, head_size
from agentic_rl.models.context import context_limit
from agentic_rl.models.mcore_layout import McoreLayout, tensor_split_sizes
from agentic_rl.models.registry import family_of

TRACKER_FILE = "latest_checkpointed_iteration.txt"
EMBEDDING = "embedding.word_embeddings.weight"


def iteration_folder(checkpoint: Path, iteration: int) -> Path:
    return checkpoint / f"iter_{iteration:07d}"


class Rank(NamedTuple):
    tensor: int
    pipeline: int
    expert: int


@dataclass(frozen=True)
class Entry:
    """One tensor of a rank's file."""

    model: str  # "model", or with virtual stages "model0", "model1", ...
    key: str  # its layers and experts are numbered from 0 in each model
    names: tuple[str, ...]  # of what it holds, numbered over the whole model
    is_grouped: bool = False  # several experts' matrices, each transposed, end to end

    def pack(self, shards: list[Tensor]) -> Tensor:
        if not self.is_grouped:
            return shards[0]
        stack = torch.stack([shard.T for shard in shards])
        return stack.view(stack.shape[1], -1) if self._is_first_matrix else stack.flatten(0, 1)

    def unpack(self, tensor: Tensor, name: str) -> Tensor:
        if not self.is_grouped:
            return tensor
        rows, columns = (len(tensor), -1) if self._is_first_matrix else (-1, tensor.shape[1])
        return tensor.view(len(self.names), rows, columns)[self.names.index(name)].T

    @property
    def _is_first_matrix(self) -> bool:
        return self.key.endswith("weight1")


@dataclass(frozen=True)
class CheckpointLayout:
    config: PreTrainedConfig
    vocabulary: int  # with its padding
    tensor: int = 1
    pipeline: int = 1
    expert: int = 1
    layers_per_virtual_stage: int | None = None
    layers_per_stage: tuple[int, ...] = ()  # empty for an even split
    noop_layers: tuple[int, ...] = ()  # places in the pipeline that hold no layer
    grouped_experts: bool = False
    whole_experts: bool = False  # tensor-parallel ranks share them out too, and split none

    def __post_init__(self) -> None:
        for parts, kind, size, what in self._splits():
            if size % parts:
                raise UserError(f"{kind} is {parts}, which does not divide the {size} {what}")
        counts, noops, places = self.layers_per_stage, self.noop_layers, self.places
        if counts and self.layers_per_virtual_stage:
            raise UserError(
                "a list of layers for each stage cannot be combined with virtual stages"
            )
        if counts and (len(counts), sum(counts)) != (self.pipeline, places):
            raise UserError(f"the layer list needs {self.pipeline} numbers that add up to {places}")
        if self.layers_per_virtual_stage and self.pipeline == 1:
            raise UserError("virtual stages need a pipeline-parallel size above 1")
        if len(set(noops)) < len(noops) or any(place >= places for place in noops):
            raise UserError(f"no-op layers must be different numbers below {places}")

    @property
    def places(self) -> int:
        """The layers, counting those that are no-ops."""
        return self.config.num_hidden_layers + len(self.noop_layers)

    @cached_property
    def sharding(self) -> McoreLayout:
        return McoreLayout(self.config, self.tensor, self.vocabulary, not self.whole_experts)

    def ranks(self) -> list[Rank]:
        return [Rank(*r) for r in product(*map(range, (self.tensor, self.pipeline, self.expert)))]

    def file(self, iteration_folder: Path, rank: Rank) -> Path:
        name = f"mp_rank_{rank.tensor:02d}"
        name += f"_{rank.pipeline:03d}" if self.pipeline > 1 else ""
        name += f"_{rank.expert:03d}" if self.expert > 1 else ""
        return iteration_folder / name / "model_optim_rng.pt"

    def entries(self, rank: Rank) -> Iterator[Entry]:
        stages = self.stages()
        for run, stage in enumerate(range(rank.pipeline, len(stages), self.pipeline)):
            model = f"model{run}" if len(stages) > self.pipeline else "model"
            if stage == 0:
                yield Entry(model, EMBEDDING, (EMBEDDING,))
            for local, place in enumerate(stages[stage]):
                if place not in self.noop_layers:
                    layer = place - sum(noop < place for noop in self.noop_layers)
                    yield from self._layer(model, local, layer, rank)
            if stage == len(stages) - 1:
                yield from self._ending(model)

    def tensor_of(self, entry: Entry, rank: Rank, hf_tensors: Mapping[str, Tensor]) -> Tensor:
        return entry.pack([self.sharding.shard(n, hf_tensors, rank.tensor) for n in entry.names])

    def stages(self) -> list[range]:
        """The places of each run of layers, in the order that they compute."""
        size = self.layers_per_virtual_stage or self.places // self.pipeline
        counts = self.layers_per_stage or [size] * (self.places // size)
        return [range(start, stop) for start, stop in pairwise(accumulate(counts, initial=0))]

    def _layer(self, model: str, local: int, layer: int, rank: Rank) -> Iterator[Entry]:
        here, whole = f"decoder.layers.{local}", f"decoder.layers.{layer}"
        for name, module in self.sharding.family.modules_of(layer).items():
            for kind in () if "{}" in name else module.kinds:
                yield Entry(model, f"{here}.{name}.{kind}", (f"{whole}.{name}.{kind}",))
        if layer < self.sharding.family.dense_layers:
            return
        for matrix in (1, 2):
            names = tuple(_expert_weight(whole, number, matrix) for number in self._experts(rank))
            if self.grouped_experts:
                yield Entry(model, f"{here}.mlp.experts.weight{matrix}", names, is_grouped=True)
            else:
                for number, name in enumerate(names):
                    yield Entry(model, _expert_weight(here, number, matrix), (name,))

    def _ending(self, model: str) -> Iterator[Entry]:
        norm, head = "decoder.final_layernorm.weight", "output_layer.weight"
        yield Entry(model, norm, (norm,))
        if not self.config.tie_word_embeddings:
            yield Entry(model, head, (head,))
        elif self.pipeline > 1:
            yield Entry(model, head, (EMBEDDING,))

    def _experts(self, rank: Rank) -> range:
        count = expert_count(self.config) // self._expert_holders
        holder = rank.expert * self.tensor + rank.tensor if self.whole_experts else rank.expert
        return range(holder * count, (holder + 1) * count)

    @property
    def _expert_holders(self) -> int:
        return self.expert * self.tensor if self.whole_experts else self.expert

    def _splits(self) -> list[tuple[int, str, int, str]]:
        config, experts, tensor = self.config, expert_count(self.config), "the tensor-parallel size"
        width = feed_forward_width(config)
        heads, key_heads = config.num_attention_heads, config.num_key_value_heads
        splits = [
            (self.tensor if self.tensor % key_heads else 1, tensor, key_heads, "key-value heads"),
            (self.tensor, tensor, heads, "attention heads"),
            *((self.tensor, tensor, size, what) for size, what in tensor_split_sizes(config)),
            (1 if self.whole_experts else self.tensor, tensor, width, "feed-forward channels"),
            (self._expert_holders, "the expert-parallel size", experts or 1, "expert(s)"),
        ]
        if not self.layers_per_stage:
            splits.append((self.pipeline, "the pipeline-parallel size", self.places, "layers"))
        if size := self.layers_per_virtual_stage:
            per_stage = self.places // self.pipeline
            splits.append((size, "a virtual stage's size", per_stage, "layers of a stage"))
        return splits


def _expert_weight(layer: str, expert: int, matrix: int) -> str:
    return f"{layer}.mlp.experts.local_experts.{expert}.linear_fc{matrix}.weight"


def model_arguments(config: PreTrainedConfig) -> dict[str, Any]:
    """The `args` that decide which tensors a model has, and how they are cut."""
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
        "ffn_hidden_size": (
            config.intermediate_size if family.dense_layers else feed_forward_width(config)
        ),
    }


def to_arguments(layout: CheckpointLayout) -> dict[str, Any]:
    runs, noops = len(layout.stages()) // layout.pipeline, layout.noop_layers
    return model_arguments(layout.config) | {
        "num_layers": layout.places,
        **_mixture_arguments(layout.config),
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


def _mixture_arguments(config: PreTrainedConfig) -> dict[str, Any]:
    family = family_of(config)
    if not family.shared_width:
        return {}
    return {
        "first_k_dense_replace": family.dense_layers,
        "moe_shared_expert_intermediate_size": family.shared_width,
        "moe_router_enable_expert_bias": bool(family.expert_biases),
        "multi_latent_attention": family.has_latent_attention,
    }


def from_arguments(args: Namespace, config: PreTrainedConfig | None) -> CheckpointLayout:
    """The layout that `args` describe. Without `config`, only the model's sizes are right."""
    optional = vars(args).get
    noops = _numbers(optional("noop_layers"))
    has_experts = bool(optional("num_experts"))
    if not config and optional("moe_router_enable_expert_bias"):
        raise UserError("--hf-cfg-dir must name the original model, for the sizes of its layers")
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
    """A config with only the sizes in `args`.

    The rest cannot be trusted: MindSpeed's converter leaves its default RoPE base.
    """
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
    """A list of numbers, which MindSpeed keeps either as typed or as parsed."""
    return tuple(map(int, value.split(",") if isinstance(value, str) else value or ()))
