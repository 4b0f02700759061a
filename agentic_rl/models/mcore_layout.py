"""The mapping between Hugging Face's tensors and megatron-core's shards, in both directions."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from agentic_rl.models.architecture import head_size

_ROWS, _COLUMNS, _WHOLE = 0, 1, None
# An mcore module: how tensor-parallel ranks split it, and the Hugging Face modules fused in it.
_OUTSIDE_LAYERS = {
    "embedding.word_embeddings": (_ROWS, ["model.embed_tokens"]),
    "decoder.final_layernorm": (_WHOLE, ["model.norm"]),
    "output_layer": (_ROWS, ["lm_head"]),
    "value_head": (_WHOLE, ["score"]),
}
_IN_A_LAYER = {
    "input_layernorm": (_WHOLE, ["input_layernorm"]),
    "self_attention.linear_qkv": (_ROWS, [f"self_attn.{part}_proj" for part in "qkv"]),
    "self_attention.q_layernorm": (_WHOLE, ["self_attn.q_norm"]),
    "self_attention.k_layernorm": (_WHOLE, ["self_attn.k_norm"]),
    "self_attention.linear_proj": (_COLUMNS, ["self_attn.o_proj"]),
    "pre_mlp_layernorm": (_WHOLE, ["post_attention_layernorm"]),
    "mlp.linear_fc1": (_ROWS, ["mlp.gate_proj", "mlp.up_proj"]),
    "mlp.linear_fc2": (_COLUMNS, ["mlp.down_proj"]),
    "mlp.router": (_WHOLE, ["mlp.gate"]),
}
_EXPERT = re.compile(r"experts\.local_experts\.(\d+)\.")


def hf_names(mcore_name: str) -> list[str]:
    """The Hugging Face tensors that one mcore tensor is made of."""
    return _look_up(mcore_name)[1]


def split_dimension(mcore_name: str) -> int | None:
    """None for a tensor that the trainer's tensor parallelism does not split.

    Experts are small and many, so its ranks share them out whole.
    """
    return None if is_expert(mcore_name) else _look_up(mcore_name)[0]


def is_expert(mcore_name: str) -> bool:
    return bool(_EXPERT.search(mcore_name))


def padded_vocabulary(config: PreTrainedConfig, multiple: int) -> int:
    return config.vocab_size + -config.vocab_size % multiple


def _look_up(mcore_name: str) -> tuple[int | None, list[str]]:
    module, _, kind = mcore_name.rpartition(".")
    if not (layer := re.fullmatch(r"decoder\.layers\.(\d+)\.(.+)", module)):
        dimension, parts = _OUTSIDE_LAYERS[module]
        return dimension, [f"{part}.{kind}" for part in parts]
    dimension, parts = _IN_A_LAYER[_EXPERT.sub("", layer[2])]
    if expert := _EXPERT.search(module):
        parts = [part.replace("mlp.", f"mlp.experts.{expert[1]}.") for part in parts]
    return dimension, [f"model.layers.{layer[1]}.{part}.{kind}" for part in parts]


@dataclass(frozen=True)
class McoreLayout:
    """A shard holds its share of each part in turn: for attention, once per key-value group."""

    config: PreTrainedConfig
    tensor_parallel: int = 1
    vocabulary: int | None = None  # with its padding; None pads as little as the ranks need
    splits_experts: bool = False

    def dimension(self, mcore_name: str) -> int | None:
        """Along which the ranks split this tensor."""
        return _look_up(mcore_name)[0] if self.splits_experts else split_dimension(mcore_name)

    def shard(self, mcore_name: str, hf_tensors: Mapping[str, Tensor], rank: int) -> Tensor:
        dimension = self.dimension(mcore_name)
        parts = [hf_tensors[name] for name in hf_names(mcore_name)]
        if _has_vocabulary(mcore_name):
            parts = [self._padded(parts[0])]
        if dimension is not None:
            parts = [part.tensor_split(self.tensor_parallel, dimension)[rank] for part in parts]
        if len(parts) == 1:
            return parts[0]
        groups = self._groups(mcore_name)
        return torch.cat([part.unflatten(0, (groups, -1)) for part in parts], dim=1).flatten(0, 1)

    def to_hf(self, mcore_name: str, shards: Sequence[Tensor]) -> Iterator[tuple[str, Tensor]]:
        """`shards` has one for each tensor-parallel rank, or just one if they are all alike."""
        dimension, names = self.dimension(mcore_name), hf_names(mcore_name)
        by_part = zip(*(self._unfuse(mcore_name, shard) for shard in shards), strict=True)
        for name, pieces in zip(names, by_part, strict=True):
            whole = pieces[0] if len(pieces) == 1 else torch.cat(pieces, dimension or 0)
            yield name, whole[: self.config.vocab_size] if _has_vocabulary(mcore_name) else whole

    def _padded(self, rows: Tensor) -> Tensor:
        """With copies of the last row, as Megatron's converters do."""
        size = self.vocabulary or padded_vocabulary(self.config, self.tensor_parallel)
        extra = size - self.config.vocab_size
        return torch.cat([rows, rows[-1:].expand(extra, -1)]) if extra else rows

    def _unfuse(self, mcore_name: str, shard: Tensor) -> Sequence[Tensor]:
        if "linear_qkv" not in mcore_name:
            return shard.chunk(len(hf_names(mcore_name)))
        size = head_size(self.config)
        queries = self.config.num_attention_heads // self.config.num_key_value_heads
        grouped = shard.unflatten(0, (self._groups(mcore_name), -1))
        return [part.flatten(0, 1) for part in grouped.split([queries * size, size, size], dim=1)]

    def _groups(self, mcore_name: str) -> int:
        is_attention = "linear_qkv" in mcore_name
        return self.config.num_key_value_heads // self.tensor_parallel if is_attention else 1


def _has_vocabulary(mcore_name: str) -> bool:
    return mcore_name.startswith(("embedding.", "output_layer."))
