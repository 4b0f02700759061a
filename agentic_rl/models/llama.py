"""The tensors that a model's config implies."""

from transformers import PreTrainedConfig

from agentic_rl.models.architecture import expert_count, head_size

Shapes = dict[str, tuple[int, ...]]


def hf_shapes(config: PreTrainedConfig) -> Shapes:
    """Under the names that they have in a Hugging Face folder."""
    table = (config.vocab_size, config.hidden_size)
    shapes: Shapes = {"model.embed_tokens.weight": table}
    for layer in range(config.num_hidden_layers):
        shapes |= _within(f"model.layers.{layer}", _layer(config))
    shapes["model.norm.weight"] = (config.hidden_size,)
    return shapes if config.tie_word_embeddings else shapes | {"lm_head.weight": table}


def _layer(config: PreTrainedConfig) -> Shapes:
    norm = (config.hidden_size,)
    return {
        "input_layernorm.weight": norm,
        **_within("self_attn", _attention(config)),
        "post_attention_layernorm.weight": norm,
        **_within("mlp", _feed_forward(config)),
    }


def _attention(config: PreTrainedConfig) -> Shapes:
    hidden, size = config.hidden_size, head_size(config)
    queries, keys = size * config.num_attention_heads, size * config.num_key_value_heads
    shapes: Shapes = {"o_proj.weight": (hidden, queries)}
    for part, rows in (("q", queries), ("k", keys), ("v", keys)):
        shapes[f"{part}_proj.weight"] = (rows, hidden)
        if config.model_type == "qwen2":
            shapes[f"{part}_proj.bias"] = (rows,)
    if config.model_type.startswith("qwen3"):
        shapes["q_norm.weight"] = shapes["k_norm.weight"] = (size,)
    return shapes


def _feed_forward(config: PreTrainedConfig) -> Shapes:
    hidden, experts = config.hidden_size, expert_count(config)
    if not experts:
        return _gated(hidden, config.intermediate_size)
    shapes: Shapes = {"gate.weight": (experts, hidden)}
    for expert in range(experts):
        shapes |= _within(f"experts.{expert}", _gated(hidden, config.moe_intermediate_size))
    return shapes


def _gated(hidden: int, width: int) -> Shapes:
    up = (width, hidden)
    return {"gate_proj.weight": up, "up_proj.weight": up, "down_proj.weight": (hidden, width)}


def _within(module: str, shapes: Shapes) -> Shapes:
    return {f"{module}.{name}": shape for name, shape in shapes.items()}
