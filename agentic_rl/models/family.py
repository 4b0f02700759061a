"""The base class of model families. Its defaults describe Llama."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import torch
from transformers import PreTrainedConfig

from agentic_rl.models.architecture import expert_count, feed_forward_width, head_size

Shapes = dict[str, tuple[int, ...]]
ROWS, COLUMNS, WHOLE = 0, 1, None
EXPERT_BIAS = "expert_bias"  # the one kind of tensor that never learns, and stays in float32
# The others change their frequencies with the length of the batch.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


class Module(NamedTuple):
    """One of megatron-core's modules. In a name, {} stands for an expert's number."""

    split: int | None  # the dimension along which tensor-parallel ranks split it
    parts: Shapes  # the Hugging Face modules that are fused in it, with their weights' shapes
    kinds: tuple[str, ...] = ("weight",)


@dataclass(frozen=True)
class ModelFamily:
    """Models whose layers we know, so that they can share prefixes and be split among devices."""

    model_type: ClassVar[str] = "llama"  # as in config.json
    has_qkv_bias: ClassVar[bool] = False
    has_qk_norm: ClassVar[bool] = False
    has_latent_attention: ClassVar[bool] = False

    config: PreTrainedConfig

    @property
    def rotary_size(self) -> int:
        """How many of a head's channels turn with the position."""
        return head_size(self.config)

    @property
    def dense_layers(self) -> int:
        """How many layers come before the first that has experts."""
        return 0 if expert_count(self.config) else int(self.config.num_hidden_layers)

    @property
    def shared_width(self) -> int:
        """The channels of the experts that every token uses, all together."""
        return 0

    def unsupported_features(self) -> dict[str, object]:
        """Returns what our layers cannot compute, by name, and whether this model uses it."""
        config, rope_type = self.config, self.config.rope_parameters["rope_type"]
        return {
            "sliding-window attention": "sliding_attention" in getattr(config, "layer_types", ()),
            "attention_bias": getattr(config, "attention_bias", False),
            "mlp_bias": getattr(config, "mlp_bias", False),
            f"the activation {config.hidden_act}": config.hidden_act != "silu",
            f"{rope_type} RoPE scaling": rope_type not in _ROPE_TYPES,
        }

    def mcore_config(self) -> dict[str, Any]:
        """Returns the arguments of megatron-core's `TransformerConfig` that describe the model."""
        config = self.config
        dense = {
            "num_layers": config.num_hidden_layers,
            "hidden_size": config.hidden_size,
            "ffn_hidden_size": config.intermediate_size,
            "num_attention_heads": config.num_attention_heads,
            "num_query_groups": config.num_key_value_heads,
            "kv_channels": head_size(config),
            "normalization": "RMSNorm",
            "layernorm_epsilon": config.rms_norm_eps,
            "qk_layernorm": self.has_qk_norm,
            "gated_linear_unit": True,
            "activation_func": torch.nn.functional.silu,
            "add_bias_linear": False,
            "add_qkv_bias": self.has_qkv_bias,
        }
        if not expert_count(config):
            return dense
        return dense | {
            "num_moe_experts": expert_count(config),
            "moe_ffn_hidden_size": feed_forward_width(config),
            "moe_router_topk": config.num_experts_per_tok,
            "moe_shared_expert_intermediate_size": self.shared_width or None,
        }

    def stored_name(self, name: str) -> str:
        """Returns the name in a model folder of the tensor that Llama or Qwen would call `name`."""
        return name

    @cached_property
    def outer_modules(self) -> dict[str, Module]:
        hidden, table = self.config.hidden_size, (self.config.vocab_size, self.config.hidden_size)
        return {
            "embedding.word_embeddings": Module(ROWS, {"model.embed_tokens": table}),
            "decoder.final_layernorm": Module(WHOLE, {"model.norm": (hidden,)}),
            "output_layer": Module(ROWS, {"lm_head": table}),
            "value_head": Module(WHOLE, {"score": (1, hidden)}),
        }

    @cached_property
    def layer_modules(self) -> dict[str, Module]:
        """Those of every kind of layer."""
        return self.modules_of(0) | self.modules_of(self.config.num_hidden_layers - 1)

    def modules_of(self, layer: int) -> dict[str, Module]:
        norm, is_dense = (self.config.hidden_size,), layer < self.dense_layers
        return {
            "input_layernorm": Module(WHOLE, {"input_layernorm": norm}),
            **self._attention(),
            "pre_mlp_layernorm": Module(WHOLE, {"post_attention_layernorm": norm}),
            **(self._mlp("mlp", self.config.intermediate_size) if is_dense else self._mixture()),
        }

    def hf_shapes(self) -> Shapes:
        """Returns the shape of each tensor that the model's folder must have."""
        config = self.config
        shapes, norm, head, _ = map(_tensors, self.outer_modules.values())
        for layer in range(config.num_hidden_layers):
            for name, module in self.modules_of(layer).items():
                own = [(f"model.layers.{layer}.{n}", s) for n, s in _tensors(module).items()]
                for expert in range(expert_count(config) if "{}" in name else 1):
                    shapes |= {n.format(expert): shape for n, shape in own}
        shapes |= norm | ({} if config.tie_word_embeddings else head)
        return {self.stored_name(name): shape for name, shape in shapes.items()}

    @cached_property
    def expert_biases(self) -> tuple[str, ...]:
        """Their names in a model folder."""
        layers = range(self.dense_layers, self.config.num_hidden_layers)
        if not layers or EXPERT_BIAS not in self._router().kinds:
            return ()
        return tuple(self.stored_name(f"model.layers.{n}.mlp.gate.{EXPERT_BIAS}") for n in layers)

    @cached_property
    def mtp_prefixes(self) -> tuple[str, ...]:
        """How the names of the layers for multi-token prediction start. No policy uses those."""
        first = self.config.num_hidden_layers
        count = getattr(self.config, "num_nextn_predict_layers", None) or 0
        return tuple(f"model.layers.{layer}." for layer in range(first, first + count))

    def _attention(self) -> dict[str, Module]:
        config, hidden, size = self.config, self.config.hidden_size, head_size(self.config)
        queries, keys = size * config.num_attention_heads, size * config.num_key_value_heads
        rows = {"q": queries, "k": keys, "v": keys}
        qkv: Shapes = {f"self_attn.{part}_proj": (n, hidden) for part, n in rows.items()}
        kinds = ("weight", "bias") if self.has_qkv_bias else ("weight",)
        return {
            "self_attention.linear_qkv": Module(ROWS, qkv, kinds),
            "self_attention.linear_proj": Module(COLUMNS, {"self_attn.o_proj": (hidden, queries)}),
            **{
                f"self_attention.{part}_layernorm": Module(
                    WHOLE, {f"self_attn.{part}_norm": (size,)}
                )
                for part in ("qk" if self.has_qk_norm else "")
            },
        }

    def _mixture(self) -> dict[str, Module]:
        width, shared = feed_forward_width(self.config), self.shared_width
        return {
            "mlp.router": self._router(),
            **self._mlp("mlp.experts.local_experts.{}", width, "mlp.experts.{}"),
            **(self._mlp("mlp.shared_experts", shared) if shared else {}),
        }

    def _router(self) -> Module:
        return Module(WHOLE, {"mlp.gate": (expert_count(self.config), self.config.hidden_size)})

    def _mlp(self, ours: str, width: int, theirs: str | None = None) -> dict[str, Module]:
        hidden, theirs = self.config.hidden_size, theirs or ours
        fused: Shapes = {f"{theirs}.{part}_proj": (width, hidden) for part in ("gate", "up")}
        return {
            f"{ours}.linear_fc1": Module(ROWS, fused),
            f"{ours}.linear_fc2": Module(COLUMNS, {f"{theirs}.down_proj": (hidden, width)}),
        }


def _tensors(module: Module) -> Shapes:
    return {
        f"{part}.{kind}": shape if kind == "weight" else shape[:1]
        for kind in module.kinds
        for part, shape in module.parts.items()
    }
