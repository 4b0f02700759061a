"""Loading any of transformers' language models, with or without vision."""

import copy
import functools
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedConfig

from agentic_rl.devices.cpu_matmul import tune_for_decoding
from agentic_rl.devices.device import Device
from agentic_rl.errors import UserError
from agentic_rl.models.architecture import has_vision, read_config


def auto_class(config: PreTrainedConfig) -> Any:
    return AutoModelForImageTextToText if has_vision(config) else AutoModelForCausalLM


def load_model(folder: Path, device: Device, dtype: torch.dtype, attention: str | None) -> Any:
    """Returns the folder's model, on the host."""
    model, report = auto_class(read_config(folder)).from_pretrained(
        folder,
        dtype=dtype,
        attn_implementation=attention,
        experts_implementation=None if device.has_grouped_matmul else "eager",
        output_loading_info=True,
        trust_remote_code=False,
    )
    if missing := report["missing_keys"]:  # transformers fills them at random
        raise UserError(
            f"the model in {folder} lacks {len(missing)} tensor(s), such as {min(missing)}"
        )
    return model


def empty_model(folder: Path, device: Device, dtype: torch.dtype, attention: str | None) -> Any:
    """Returns the same model as `load_model`, but on the meta device and without weights."""
    config = read_config(folder)
    experts = None if device.has_grouped_matmul else "eager"
    with torch.device("meta"):
        model = auto_class(config).from_config(
            config, dtype=dtype, attn_implementation=attention, experts_implementation=experts
        )
    return model.eval()


def load_decoder(folder: Path, device: Device, dtype: torch.dtype, attention: str | None) -> Any:
    """Returns the folder's model on the device, frozen and tuned for decoding."""
    model = load_model(folder, device, dtype, attention)
    model.to(device.torch_device).requires_grad_(False)
    for parameter in model.parameters():
        if not parameter.untyped_storage().resizable():  # it maps the file, and could not be freed
            parameter.data = parameter.clone()
    model.tie_weights()  # a move to an NPU may make two parameters of one
    tune_for_decoding(model)
    return model


def reuse_last_encoding(model: Any) -> None:
    """Caches a frozen image encoder's last result, as a group's rows come with the same image."""
    if not has_vision(model.config) or (encoder := model.get_encoder(modality="image")) is model:
        return
    encode, last = encoder.forward, dict[str, Any]()

    @functools.wraps(encode)
    def forward(*args: Any, **kwargs: Any) -> Any:
        given = dict(enumerate(args)) | kwargs
        if not last or not _are_same(given, last["given"]):
            last.update(given=given, result=encode(*args, **kwargs))
        return copy.copy(last["result"])  # some callers replace its fields

    encoder.forward = forward


def _are_same(first: dict[Any, Any], second: dict[Any, Any]) -> bool:
    def is_same(a: Any, b: Any) -> bool:
        return torch.equal(a, b) if isinstance(a, Tensor) and isinstance(b, Tensor) else a is b

    return first.keys() == second.keys() and all(is_same(first[k], second[k]) for k in first)
