"""Opening one rank's `.pt` file without running anything that is pickled in it."""

import pickle
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from torch import serialization

from agentic_rl.core.errors import UserError


class _Inert:
    """Takes the place of each class and function that a file names, such as Megatron's enums."""

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


_HARMLESS: dict[str, Any] = {
    "argparse.Namespace": Namespace,
    "collections.defaultdict": lambda *_: {},  # torch fills no other kind of dict
}


def read_rank_file(path: Path) -> dict[str, Any]:
    """Its tensors are mapped, so they take no memory until they are read."""
    if not path.is_file():
        raise UserError(f"{path} is missing, so the checkpoint is incomplete")
    try:
        content = _load_with_stand_ins(path)
    except pickle.UnpicklingError as error:
        raise UserError(f"{path} holds more than tensors and settings, and is not safe") from error
    except (OSError, RuntimeError, ValueError, EOFError) as error:
        raise UserError(f"{path} is cut short or is no PyTorch file ({error})") from error
    if not isinstance(content, dict) or not isinstance(content.get("args"), Namespace):
        raise UserError(f"{path} is no Megatron checkpoint: it has no args")
    return content


def _load_with_stand_ins(path: Path) -> Any:
    """What other libraries have declared safe is set aside: it would choke on the stand-ins."""
    declared = serialization.get_safe_globals()
    serialization.clear_safe_globals()
    try:
        names = serialization.get_unsafe_globals_in_checkpoint(path)
        with serialization.safe_globals([(_HARMLESS.get(name, _Inert), name) for name in names]):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    finally:
        serialization.add_safe_globals(declared)
