"""Tiny random models of the real architectures, with a small byte-level tokenizer."""

import copy

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

VOCABULARY = 330  # more than the tokenizer's, as in real models
CHATML = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PLAIN = CHATML.replace("if tools", "if false")
# These two write calls as each family does.
HERMES = CHATML.replace(
    "{{ m.content }}",
    "{{ m.content }}{% for call in m.tool_calls %}"
    "<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}",
)
LLAMA = HERMES.replace("<tool_call>", "").replace("</tool_call>", "")
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
YARN_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1000.0,
    "factor": 4.0,
    "original_max_position_embeddings": 512,
}
SHARED_EXPERTS = {
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 8,
    "n_routed_experts": 8,
    "n_shared_experts": 2,
    "num_experts_per_tok": 2,
    "routed_scaling_factor": 2.5,
}
FAMILIES = {
    "llama": {"model_type": "llama", "tie_word_embeddings": True},
    "llama3": {"model_type": "llama", "tie_word_embeddings": False, "rope_parameters": LLAMA3_ROPE},
    "qwen2": {"model_type": "qwen2", "tie_word_embeddings": False},
    "qwen3": {"model_type": "qwen3", "tie_word_embeddings": True, "head_dim": 16},
    "qwen3-moe": {
        "model_type": "qwen3_moe",
        "head_dim": 16,
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 24,
        "norm_topk_prob": True,
    },
    "qwen3-yarn": {"model_type": "qwen3", "head_dim": 16, "rope_parameters": YARN_ROPE},
    "glm4-moe": SHARED_EXPERTS
    | {
        "model_type": "glm4_moe",
        "head_dim": 16,
        "attention_bias": True,
        "use_qk_norm": True,
        "rope_parameters": YARN_ROPE | {"partial_rotary_factor": 0.5},
    },
    "deepseek-v3": SHARED_EXPERTS
    | {
        "model_type": "deepseek_v3",
        "num_key_value_heads": 4,
        "q_lora_rank": 24,
        "kv_lora_rank": 16,
        "qk_nope_head_dim": 12,
        "qk_rope_head_dim": 8,
        "v_head_dim": 12,
        "n_group": 2,
        "topk_group": 1,
        "rope_parameters": YARN_ROPE | {"mscale": 0.7, "mscale_all_dim": 1.0},
    },
}
# Only the hf trainer takes these: recurrent layers, and a window with capped logits.
OTHERS = {
    "qwen3.5": {
        "model_type": "qwen3_5_text",
        "head_dim": 16,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    },
    "gemma2": {
        "model_type": "gemma2",
        "head_dim": 8,
        "sliding_window": 8,
        "final_logit_softcapping": 2.0,
    },
}
SEEING = CHATML.replace(
    "{{ m.content }}",
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}"
    "{{ p.text or '<image>' }}{% endfor %}{% endif %}",
)


def make_tokenizer(template=CHATML):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=320,
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    text = "user assistant system hello there, the answer is what the question asks; think again"
    core.train_from_iterator([text], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|im_end|>", chat_template=template
    )


def save_model(folder, family="llama", seed=0, **changes):
    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 2048,
        "eos_token_id": 2,
        "bos_token_id": None,
    }
    torch.manual_seed(seed)
    values = sizes | (FAMILIES | OTHERS).get(family, FAMILIES["llama"]) | changes
    config = AutoConfig.for_model(**copy.deepcopy(values))
    is_seeing = family == "vision"
    model, words = (
        _with_vision(config)
        if is_seeing
        else (AutoModelForCausalLM.from_config(config), make_tokenizer())
    )
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            # Large weights, and norms and biases off their defaults, so that every one matters.
            parameter.normal_(float(parameter.mean()) if "norm" in name else 0.0, 0.2)
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer.normal_(0.0, 0.2)
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return folder


def _with_vision(text):
    """SmolVLM's architecture, in which an image is four tokens."""
    from transformers import (
        AutoModelForImageTextToText,
        Idefics3ImageProcessorPil,
        Idefics3Processor,
    )

    size = {"longest_edge": 16}
    images = Idefics3ImageProcessorPil(size=size, max_image_size=size, do_image_splitting=False)
    processor = Idefics3Processor(
        images, make_tokenizer(SEEING), image_seq_len=4, chat_template=SEEING
    )
    eyes = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    config = AutoConfig.for_model(
        "idefics3",
        text_config=text.to_dict(),
        vision_config=eyes | {"image_size": 16, "patch_size": 4},
        image_token_id=processor.image_token_id,
        pad_token_id=0,
    )
    return AutoModelForImageTextToText.from_config(config), processor
