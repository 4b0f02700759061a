"""Fitting a translated AgentSDK config to the model and the devices at hand."""

import math
from typing import Any

from agentic_rl.compat.agentsdk.config import Keys


def fitted(keys: Keys, model: Any, accelerators: int | None) -> Keys:
    """New values for keys that were written for 8 NPUs and a model with a long context."""
    limit, context = model.max_position_embeddings, keys["rollout.max_context_tokens"]
    context = limit if context == "auto" else context
    allowed, prompt = min(context, limit), keys["rollout.max_prompt_tokens"] or context
    prompt = prompt if prompt < allowed else max(1, min(prompt * allowed // context, allowed // 2))
    return {
        "rollout.max_context_tokens": allowed,
        "rollout.max_prompt_tokens": prompt,
        "rollout.max_new_tokens": min(keys["rollout.max_new_tokens"], allowed - prompt),
        **(_ON_A_CPU if accelerators is None else _fitted_layout(keys, model, accelerators)),
    }


_ON_A_CPU = {
    "model.dtype": "float32",
    "cluster.devices": "auto",
    "rollout.tensor_parallel": 1,
    **{f"trainer.{kind}_parallel": 1 for kind in ("tensor", "pipeline", "expert")},
}


def _fitted_layout(keys: Keys, model: Any, accelerators: int | None) -> Keys:
    wanted, present = keys["cluster.devices"], accelerators or 1
    devices = present if wanted == "auto" else min(present, wanted)
    splittable = math.gcd(devices, model.num_key_value_heads, model.intermediate_size)
    tensor = math.gcd(keys["trainer.tensor_parallel"], splittable)
    pipeline = math.gcd(
        keys["trainer.pipeline_parallel"], model.num_hidden_layers, devices // tensor
    )
    experts = getattr(model, "num_experts", 1)
    heads = model.num_attention_heads
    return {
        "cluster.devices": devices,
        "trainer.tensor_parallel": tensor,
        "trainer.pipeline_parallel": pipeline,
        "trainer.expert_parallel": math.gcd(
            keys["trainer.expert_parallel"], experts, devices // pipeline
        ),
        "rollout.tensor_parallel": math.gcd(keys["rollout.tensor_parallel"], devices, heads),
    }
