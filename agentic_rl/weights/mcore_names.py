"""The mapping between Hugging Face's tensors and megatron-core's, in both directions."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from agentic_rl.weights.architecture import head_size

_OUTSIDE_LAYERS = {
    "embedding.word_embeddings": "model.embed_tokens",
    "decoder.final_layernorm": "model.norm",
    "output_layer": "lm_head",
}
_IN_A_LAYER = {
    "input_layernorm": ["input_layernorm"],
    "self_attention.linear_qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "self_attention.q_layernorm": ["self_attn.q_norm"],
    "self_attention.k_layernorm": ["self_attn.k_norm"],
    "self_attention.linear_proj": ["self_attn.o_proj"],
    "pre_mlp_layernorm": ["post_attention_layernorm"],
    "mlp.linear_fc1": ["mlp.gate_proj", "mlp.up_proj"],
    "mlp.linear_fc2": ["mlp.down_proj"],
}


def hf_names(mcore_name: str) -> list[str]:
    """The Hugging Face tensors that one mcore tensor is made of."""
    module, _, kind = mcore_name.rpartition(".")
    if layer := re.fullmatch(r"decoder\.layers\.(\d+)\.(.+)", module):
        return [f"model.layers.{layer[1]}.{part}.{kind}" for part in _IN_A_LAYER[layer[2]]]
    return [f"{_OUTSIDE_LAYERS[module]}.{kind}"]


@dataclass(frozen=True)
class McoreLayout:
    """Fused tensors hold their parts' rows in turn: for attention, once per key-value group."""

    config: PreTrainedConfig

    def from_hf(self, mcore_name: str, hf_tensors: Mapping[str, Tensor]) -> Tensor:
        parts = [hf_tensors[name] for name in hf_names(mcore_name)]
        if len(parts) == 1:
            return parts[0]
        groups, _ = self._fusion(mcore_name)
        return torch.cat([part.unflatten(0, (groups, -1)) for part in parts], dim=1).flatten(0, 1)

    def to_hf(self, mcore_name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        names = hf_names(mcore_name)
        if len(names) == 1:
            yield names[0], tensor
            return
        groups, rows = self._fusion(mcore_name)
        parts = tensor.unflatten(0, (groups, -1)).split(rows, dim=1)
        yield from zip(names, (part.flatten(0, 1) for part in parts), strict=True)

    def _fusion(self, mcore_name: str) -> tuple[int, list[int]]:
        """The number of groups, and each part's rows in one group."""
        if "linear_qkv" not in mcore_name:
            return 1, [self.config.intermediate_size] * 2
        groups, size = self.config.num_key_value_heads, head_size(self.config)
        return groups, [self.config.num_attention_heads // groups * size, size, size]
