"""The mapping between Hugging Face's tensors and megatron-core's shards, in both directions."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from agentic_rl.core.parallelism import Parallelism
from agentic_rl.models.architecture import expert_count, head_size
from agentic_rl.models.family import EXPERT_BIAS, ModelFamily, Module, Shapes
from agentic_rl.models.registry import family_of

_EXPERT = re.compile(r"experts\.local_experts\.(\d+)\.")


def is_expert(mcore_name: str) -> bool:
    return bool(_EXPERT.search(mcore_name))


def parallel_sizes(parallelism: Parallelism) -> dict[str, Any]:
    """Returns the sizes that megatron-core's process groups and its model config must agree on."""
    runs = parallelism.virtual_pipeline
    return {
        "tensor_model_parallel_size": parallelism.tensor,
        "context_parallel_size": parallelism.context,
        "pipeline_model_parallel_size": parallelism.pipeline,
        "virtual_pipeline_model_parallel_size": runs if runs > 1 else None,
        "expert_model_parallel_size": parallelism.expert,
        "expert_tensor_parallel_size": 1,
    }


def padded_vocabulary(config: PreTrainedConfig, multiple: int) -> int:
    return config.vocab_size + -config.vocab_size % multiple


def tensor_split_sizes(config: PreTrainedConfig) -> list[tuple[int, str]]:
    """Returns the channels that tensor-parallel ranks must share evenly, outside routed experts."""
    family, heads = family_of(config), config.num_attention_heads + 2 * config.num_key_value_heads
    return [
        (config.intermediate_size if family.dense_layers else 0, "feed-forward channels"),
        (family.shared_width, "channels of shared experts"),
        (heads * head_size(config), "channels of queries, keys and values"),
    ]


@dataclass(frozen=True)
class McoreLayout:
    """A shard holds its share of each part in turn.

    Attention's parts take turns once for each key-value head, and that whole is cut evenly. So
    with more ranks than such heads, a shard is only a piece of one head's turn.
    """

    config: PreTrainedConfig
    tensor_parallel: int = 1
    vocabulary: int | None = None  # with its padding; None pads as little as the ranks need
    splits_experts: bool = False  # they are small and many, so a trainer shares them out whole

    @cached_property
    def family(self) -> ModelFamily:
        return family_of(self.config)

    def hf_names(self, mcore_name: str) -> list[str]:
        """Returns the Hugging Face tensors that one mcore tensor is made of."""
        (prefix, module), kind = self._module(mcore_name), mcore_name.rpartition(".")[2]
        names = (prefix + part.format(*_EXPERT.findall(mcore_name)) for part in module.parts)
        return [self.family.stored_name(f"{name}.{kind}") for name in names]

    def dimension(self, mcore_name: str) -> int | None:
        """Returns the dimension along which the ranks split this tensor, if they do."""
        is_whole = is_expert(mcore_name) and not self.splits_experts
        return None if is_whole else self._module(mcore_name)[1].split

    def shard(self, mcore_name: str, hf_tensors: Mapping[str, Tensor], rank: int) -> Tensor:
        dimension = self.dimension(mcore_name)
        parts = [hf_tensors[name] for name in self.hf_names(mcore_name)]
        if _has_vocabulary(mcore_name):
            parts = [self._padded(parts[0])]
        if _is_qkv(mcore_name):
            groups = self.config.num_key_value_heads
            parts = [torch.cat([p.unflatten(0, (groups, -1)) for p in parts], dim=1).flatten(0, 1)]
        if dimension is not None:
            parts = [part.tensor_split(self.tensor_parallel, dimension)[rank] for part in parts]
        return _joined(parts)

    def to_hf(self, mcore_name: str, shards: Sequence[Tensor]) -> Iterator[tuple[str, Tensor]]:
        """`shards` has one for each tensor-parallel rank, or just one if they are all alike."""
        dimension, names = self.dimension(mcore_name), self.hf_names(mcore_name)
        if _is_qkv(mcore_name):
            yield from zip(names, self._unfuse_qkv(_joined(shards)), strict=True)
            return
        by_part = zip(*(shard.chunk(len(names)) for shard in shards), strict=True)
        for name, pieces in zip(names, by_part, strict=True):
            whole = _joined(pieces, dimension or 0)
            yield name, whole[: self.config.vocab_size] if _has_vocabulary(mcore_name) else whole

    def shard_shapes(self) -> Shapes:
        """Returns a shard's shape for each parameter of a policy, in the order of the layers."""
        config, names = self.config, ["embedding.word_embeddings.weight"]
        for layer in range(config.num_hidden_layers):
            for name, module in self.family.modules_of(layer).items():
                for expert in range(expert_count(config) if "{}" in name else 1):
                    own = f"decoder.layers.{layer}.{name.format(expert)}"
                    names += [f"{own}.{kind}" for kind in module.kinds if kind != EXPERT_BIAS]
        names += ["decoder.final_layernorm.weight"]
        names += [] if config.tie_word_embeddings else ["output_layer.weight"]
        return {name: self._shard_shape(name) for name in names}

    def _shard_shape(self, mcore_name: str) -> tuple[int, ...]:
        parts = list(self._module(mcore_name)[1].parts.values())
        rows = self._rows if _has_vocabulary(mcore_name) else sum(part[0] for part in parts)
        shape = [rows, *parts[0][1:]] if mcore_name.endswith(".weight") else [rows]
        if (dimension := self.dimension(mcore_name)) is not None:
            shape[dimension] //= self.tensor_parallel
        return tuple(shape)

    @property
    def _rows(self) -> int:
        """Of the embedding and the head."""
        return self.vocabulary or padded_vocabulary(self.config, self.tensor_parallel)

    def _module(self, mcore_name: str) -> tuple[str, Module]:
        """Returns a tensor's module, after the prefix of its layer in Hugging Face's names."""
        name = _EXPERT.sub("experts.local_experts.{}.", mcore_name).rpartition(".")[0]
        if layer := re.fullmatch(r"decoder\.layers\.(\d+)\.(.+)", name):
            return f"model.layers.{layer[1]}.", self.family.layer_modules[layer[2]]
        return "", self.family.outer_modules[name]

    def _padded(self, rows: Tensor) -> Tensor:
        """With copies of the last row, as Megatron's converters do."""
        extra = self._rows - self.config.vocab_size
        return torch.cat([rows, rows[-1:].expand(extra, -1)]) if extra else rows

    def _unfuse_qkv(self, whole: Tensor) -> list[Tensor]:
        size, groups = head_size(self.config), self.config.num_key_value_heads
        queries = self.config.num_attention_heads // groups
        parts = whole.unflatten(0, (groups, -1)).split([queries * size, size, size], dim=1)
        return [part.flatten(0, 1) for part in parts]


def _joined(pieces: Sequence[Tensor], dimension: int = 0) -> Tensor:
    return pieces[0] if len(pieces) == 1 else torch.cat(list(pieces), dimension)


def _is_qkv(mcore_name: str) -> bool:
    return ".linear_qkv." in mcore_name


def _has_vocabulary(mcore_name: str) -> bool:
    return mcore_name.startswith(("embedding.", "output_layer."))
