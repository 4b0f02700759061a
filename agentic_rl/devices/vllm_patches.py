"""Patches that vLLM 0.23.0 needs on every device. Apply them inside its workers."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle


def report_tempered_logprobs(sampler: nn.Module) -> None:
    """vLLM reports log-probs before the temperature, or after the filters and the ban on ending.

    Training needs the ones in between. With the temperature applied first, those are its raw ones.
    """
    sampler.register_forward_pre_hook(_apply_temperature_first, with_kwargs=True)


def _apply_temperature_first(
    _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    metadata = kwargs["sampling_metadata"]
    if metadata.all_greedy:
        return args, kwargs
    is_random = metadata.temperature > 0
    temperature = torch.where(is_random, metadata.temperature, 1.0)
    metadata = replace(
        metadata,
        temperature=is_random.to(temperature.dtype),
        presence_penalties=metadata.presence_penalties / temperature,
        frequency_penalties=metadata.frequency_penalties / temperature,
    )
    logits = kwargs["logits"].float().div_(temperature[:, None])
    return args, kwargs | {"logits": logits, "sampling_metadata": metadata}


def keep_expert_biases_exact() -> RemovableHandle:
    """vllm-ascend rounds GLM's to the model's type, and would choose other experts than a trainer.

    Call it before the model is built. It undoes that as each layer is given to its parent.
    """

    def restore(_: nn.Module, __: str, layer: nn.Module | None) -> None:
        if isinstance(bias := getattr(layer, "e_score_correction_bias", None), nn.Parameter):
            bias.data = bias.data.float()

    return nn.modules.module.register_module_module_registration_hook(restore)
