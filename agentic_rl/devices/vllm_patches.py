"""Patches that vLLM 0.23.0 needs on every device. All but the last are for its workers."""

from dataclasses import replace
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

_AFTER_LOADING = "process_weights_after_loading"


def report_tempered_logprobs(sampler: nn.Module) -> None:
    """vLLM reports log-probs before the temperature, or after the filters and the ban on ending.

    Training needs the ones in between. With the temperature applied first, those are its raw ones.
    """
    sampler.register_forward_pre_hook(_apply_temperature_first, with_kwargs=True)


@torch.no_grad()
def refresh_derived_weights(model: nn.Module, dtype: torch.dtype) -> None:
    """Repeats the attention layers' step after loading, in which vllm-ascend copies MLA's weights.

    The copies are no parameters, so a sync would leave them stale unseen. This step overwrites
    them in place. The experts' step cannot be repeated, and keeps no copy.
    """
    for layer in model.modules():
        if isinstance(layer, AttentionLayerBase) and hasattr(layer, _AFTER_LOADING):
            getattr(layer, _AFTER_LOADING)(dtype)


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


def count_unsplit_images() -> None:
    """vLLM takes a SmolVLM image that is not split for one of no patches, and its engine dies."""
    from vllm.model_executor.models.idefics3 import Idefics3ProcessingInfo

    def count(info: Any, **image: Any) -> int:
        return max(1, info._get_image_feature_grid_size(**image)[0])

    Idefics3ProcessingInfo.get_num_patches = count
