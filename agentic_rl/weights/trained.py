"""A checkpoint's tensors as an export has them, read one at a time and with no trainer."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from agentic_rl.devices.selection import DEVICES
from agentic_rl.errors import UserError
from agentic_rl.weights.hf_folder import WeightFiles, writing_weights
from agentic_rl.weights.places import find_places
from agentic_rl.weights.transports import NamedTensors

Adapters = dict[str, tuple[Tensor, Tensor]]  # the down and the up matrix, by layer
_MERGED_AT_ONCE = 2**24  # values, as a sampler may be awake on the same device


def from_master_weights(
    weights: WeightFiles, base: Path, dtype: torch.dtype, *, names_as_in_memory: bool
) -> NamedTensors:
    if not names_as_in_memory:
        yield from ((name, weights[name].to(dtype)) for name in weights)
        return
    from transformers.core_model_loading import revert_weight_conversion

    model = _empty_model(base, dtype)
    parameters = dict(model.named_parameters())  # a buffer, such as a router's bias, keeps its type
    for name, tensor in weights.items():
        cast = tensor.to(dtype) if name in parameters else tensor
        yield from revert_weight_conversion(model, {name: cast}).items()


def matrix_names(layer: str) -> tuple[str, str]:
    """Returns the names in a checkpoint of a layer's down and up matrix, which are peft's."""
    return f"{layer}.lora_A.default.weight", f"{layer}.lora_B.default.weight"


def read_adapters(tensors: Mapping[str, Tensor]) -> Adapters:
    layers = (name.partition(".lora_A.")[0] for name in tensors if ".lora_A." in name)
    names = {layer: matrix_names(layer) for layer in layers}
    return {layer: (tensors[down], tensors[up]) for layer, (down, up) in names.items()}


def merged(weight: Tensor, down: Tensor, up: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    """Returns a new weight. The sum is in float32, as the adapter is, and is rounded once."""
    result, rows = torch.empty_like(weight, dtype=dtype), _MERGED_AT_ONCE // weight.shape[1]
    for start in range(0, len(weight), rows):
        some = slice(start, start + rows)
        result[some] = weight[some] + scale * up[some] @ down
    return result


def with_adapters_merged(
    base: WeightFiles, adapters: Adapters, alpha: float, dtype: torch.dtype
) -> NamedTensors:
    """Yields each tensor of the base that the model uses."""
    places, unmerged = find_places(base), set(adapters)
    buffers = dict(_empty_model(base.folder, dtype).named_buffers())
    copies = {name for names in places.copies(base).values() for name in names[1:]}
    for name in (name for name in base if places.of(name).targets and name not in copies):
        place, tensor = places.of(name), base[name]
        tensor = tensor if place.targets[0] in buffers else tensor.to(dtype)
        layer = place.targets[0].removesuffix(".weight")
        if layer in adapters and not place.is_converted:
            down, up = adapters[layer]
            tensor = merged(tensor, down, up, alpha / len(down), dtype)
            unmerged.discard(layer)
        yield name, tensor
    if unmerged:
        raise UserError(
            f"{base.folder} stores no weight of its own for the adapter {min(unmerged)}"
        )


def write_adapters(adapters: Adapters, alpha: int, base: str, folder: Path) -> None:
    """Writes them as `PeftModel.from_pretrained` reads them."""
    import peft

    rank = len(next(iter(adapters.values()))[0])
    config = peft.LoraConfig(
        r=rank, lora_alpha=alpha, target_modules=list(adapters), base_model_name_or_path=base
    )
    tensors = {
        f"base_model.model.{name}.lora_{letter}.weight": matrix.cpu().contiguous()
        for name, pair in adapters.items()
        for letter, matrix in zip("AB", pair, strict=True)
    }
    with writing_weights(folder):
        config.save_pretrained(str(folder))
        save_file(tensors, folder / "adapter_model.safetensors")


def _empty_model(folder: Path, dtype: torch.dtype) -> torch.nn.Module:
    from agentic_rl.weights.hf_model import empty_model

    return empty_model(folder, DEVICES["cpu"], dtype, None)
