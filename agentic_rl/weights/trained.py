"""A checkpoint's tensors as an export has them, read one at a time and with no trainer."""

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


def read_adapters(files: WeightFiles) -> Adapters:
    layers = (name.partition(".lora_A.")[0] for name in files if ".lora_A." in name)
    return {
        n: (files[f"{n}.lora_A.default.weight"], files[f"{n}.lora_B.default.weight"])
        for n in layers
    }


def with_adapters_merged(
    base: WeightFiles, adapters: Adapters, alpha: float, dtype: torch.dtype
) -> NamedTensors:
    """Yields each tensor of the base that the model uses."""
    places, unmerged = find_places(base), set(adapters)
    parameters = dict(_empty_model(base.folder, dtype).named_parameters())
    copies = {name for names in places.copies(base).values() for name in names[1:]}
    for name in (name for name in base if places.of(name).targets and name not in copies):
        place, tensor = places.of(name), base[name]
        tensor = (
            tensor.to(dtype) if place.is_converted or place.targets[0] in parameters else tensor
        )
        layer = place.targets[0].removesuffix(".weight")
        if layer in adapters and not place.is_converted:
            down, up = adapters[layer]
            tensor = (tensor + alpha / len(down) * up @ down).to(dtype)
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
