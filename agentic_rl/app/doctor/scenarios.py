"""The self-test's tiny random models, and the settings that it runs each of them with."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.utils.logging import disable_progress_bar

from agentic_rl.testing import byte_tokenizer


class Scenario(NamedTuple):
    model: str  # in `_MODELS`
    overrides: str  # for two devices; those that the machine or its sampler cannot take are dropped


SCENARIOS = [
    Scenario("Qwen2", "rollout.replicas=2 trainer.adam_on_host=true"),
    Scenario("Qwen3", "trainer.context_parallel=2"),
    Scenario("Qwen3", "trainer.pipeline_parallel=2 trainer.recompute=true"),
    Scenario(
        "Qwen3-MoE", "trainer.tensor_parallel=2 trainer.expert_parallel=2 rollout.tensor_parallel=2"
    ),
    Scenario("GLM-4.5", "cluster.placement=disaggregated"),
    Scenario("DeepSeek-V3", "trainer.expert_parallel=2 rollout.expert_parallel=2"),
    Scenario("Qwen3", "trainer.lora_rank=8 cluster.placement=hybrid"),
]

# Small, but in the shapes that fused kernels are written for.
_SIZES = {
    "vocab_size": 1024,
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
_HEADS = {"head_dim": 128}
_SHARED_EXPERTS = {
    "first_k_dense_replace": 1,
    "n_routed_experts": 16,
    "moe_intermediate_size": 128,
    "num_experts_per_tok": 4,
}
_CHOSEN = [5, 7, 9, 11]  # of those: in two of four groups, and on both of two ranks
_MODELS: dict[str, dict[str, Any]] = {
    "Qwen2": {"model_type": "qwen2", **_HEADS},
    # Its three layers give a pipeline uneven stages.
    "Qwen3": {"model_type": "qwen3", **_HEADS, "num_hidden_layers": 3, "tie_word_embeddings": True},
    "Qwen3-MoE": {
        "model_type": "qwen3_moe",
        **_HEADS,
        "num_experts": 4,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 256,
        "norm_topk_prob": True,
    },
    "GLM-4.5": {
        "model_type": "glm4_moe",
        **_HEADS,
        **_SHARED_EXPERTS,
        "attention_bias": True,
        "use_qk_norm": True,
    },
    # Its heads and its keys' latent keep their true sizes, which are the config's defaults.
    "DeepSeek-V3": {
        "model_type": "deepseek_v3",
        **_SHARED_EXPERTS,
        "hidden_size": 1024,  # the least for an NPU's kernels that send tokens to experts
        "intermediate_size": 128,
        "num_key_value_heads": 4,
        "q_lora_rank": 128,
        "n_group": 4,
        "topk_group": 2,
    },
}


@torch.no_grad()
def save_model(folder: Path, name: str) -> None:
    disable_progress_bar()
    config = AutoConfig.for_model(**_SIZES | _MODELS[name])
    model, generator = AutoModelForCausalLM.from_config(config), torch.Generator().manual_seed(0)
    # Rounding must not choose experts that matter. A decisive softmax leaves the last one almost
    # no share. Sigmoids are not decisive, so there the bias alone chooses.
    biases = [bias for key, bias in model.named_buffers() if key.endswith("correction_bias")]
    for key, parameter in model.named_parameters():
        gain = 4.8 if key.endswith("mlp.gate.weight") and not biases else 0.8
        spread = gain / config.hidden_size**0.5
        parameter.normal_(1.0 if "norm" in key else 0.0, spread, generator=generator)
    for bias in biases:
        bias[_CHOSEN] = 2
    model.to(torch.bfloat16).save_pretrained(folder)  # the same weights in either precision
    byte_tokenizer().save_pretrained(folder)
