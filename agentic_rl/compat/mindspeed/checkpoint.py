"""Reading and writing a Megatron checkpoint of any layout as Hugging Face's tensors."""

import pickle
import re
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, serialization
from transformers import PreTrainedConfig

from agentic_rl.compat.mindspeed.layout import (
    TRACKER_FILE,
    CheckpointLayout,
    Entry,
    Rank,
    from_arguments,
    iteration_folder,
    model_arguments,
    sizes_config,
    to_arguments,
)
from agentic_rl.errors import UserError
from agentic_rl.models.registry import family_of

_HAS_EXTRA_STATE = re.compile(r"(.*\.linear_\w+)\.weight")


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
    """A rank's file, with its tensors mapped so that they take no memory until they are read."""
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
    """Loads with stand-ins, and without other libraries' safe globals, which choke on those."""
    declared = serialization.get_safe_globals()
    serialization.clear_safe_globals()
    try:
        names = serialization.get_unsafe_globals_in_checkpoint(path)
        with serialization.safe_globals([(_HARMLESS.get(name, _Inert), name) for name in names]):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    finally:
        serialization.add_safe_globals(declared)


class McoreCheckpoint(Mapping[str, Tensor]):
    """A checkpoint's Hugging Face tensors, each joined on demand. Files are checked at once."""

    def __init__(self, folder: Path, config: PreTrainedConfig | None = None) -> None:
        self.folder = _latest_iteration(folder)
        self.layout = _read_layout(self.folder, config)
        self._shapes = self.layout.sharding.family.hf_shapes()
        self._blanks = {n: torch.empty(shape, device="meta") for n, shape in self._shapes.items()}
        # For each mcore tensor and each part of it: the first file that has it, and its view there.
        self._parts: dict[str, dict[int, tuple[Path, Tensor]]] = defaultdict(dict)
        for rank in self.layout.ranks():
            self._add(rank)
        parts_of = self.layout.sharding.hf_names
        self._made_from = {hf_name: name for name in self._parts for hf_name in parts_of(name)}

    def __getitem__(self, hf_name: str) -> Tensor:
        name = self._made_from[hf_name]
        shards = [shard for _, shard in self._parts[name].values()]
        return dict(self.layout.sharding.to_hf(name, shards))[hf_name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._shapes)

    def __len__(self) -> int:
        return len(self._shapes)

    def _add(self, rank: Rank) -> None:
        path = self.layout.file(self.folder, rank)
        tensors = _tensors_in(read_rank_file(path))
        for entry in self.layout.entries(rank):
            found = tensors.pop((entry.model, entry.key), None)
            expected = list(self.layout.tensor_of(entry, rank, self._blanks).shape)
            if found is None or list(found.shape) != expected:
                has = "no" if found is None else f"a {list(found.shape)}"
                raise UserError(f"{path} has {has} {entry.key}; the model needs a {expected} one")
            self._keep(entry, rank, path, found)
        if tensors:
            raise UserError(f"{path} has {min(tensors)[1]}, for which the model has no place")

    def _keep(self, entry: Entry, rank: Rank, path: Path, tensor: Tensor) -> None:
        for name in entry.names:
            shard = entry.unpack(tensor, name)
            part = 0 if self.layout.sharding.dimension(name) is None else rank.tensor
            other_path, copy = self._parts[name].setdefault(part, (path, shard))
            if copy is not shard and not torch.equal(copy, shard):
                raise UserError(
                    f"{path} and {other_path} hold different copies of {name}, "
                    "so they are not from the same checkpoint"
                )


def _latest_iteration(folder: Path) -> Path:
    tracker = folder / TRACKER_FILE
    if not tracker.is_file():
        raise UserError(f"{folder} is no Megatron checkpoint: it has no {TRACKER_FILE}")
    text = tracker.read_text("utf-8-sig", errors="replace").strip()
    if text != "release" and not text.isdecimal():
        raise UserError(f"{tracker} should hold an iteration's number, not {text!r:.40}")
    return folder / text if text == "release" else iteration_folder(folder, int(text))


def _read_layout(folder: Path, config: PreTrainedConfig | None) -> CheckpointLayout:
    if not (first := min(folder.glob("mp_rank_*/model_optim_rng.pt"), default=None)):
        raise UserError(f"{folder} has no mp_rank_*/model_optim_rng.pt; only that format is read")
    args = read_rank_file(first)["args"]
    try:
        if config:
            _check_same_model(first, args, config)
        return from_arguments(args, config)
    except AttributeError as error:
        raise UserError(f"{first} does not say what its {error.name} is") from error


def _check_same_model(path: Path, args: Namespace, config: PreTrainedConfig) -> None:
    saved, given = model_arguments(sizes_config(args)), model_arguments(config)
    unchecked = {"add_qkv_bias", "qk_layernorm"}  # the tensors will show these
    if family_of(config).shared_width:  # its dense layers and its experts differ in width
        unchecked.add("ffn_hidden_size")
    # A training run may have noted its tokenizer's size, or none.
    if (vars(args).get("vocab_size") or 0) <= config.vocab_size <= args.padded_vocab_size:
        unchecked.add("vocab_size")
    for key in saved:
        if saved[key] != given[key] and key not in unchecked:
            raise UserError(
                f"{path} is of another model: its {key} is {saved[key]}, "
                f"and the Hugging Face config's is {given[key]}"
            )


def _tensors_in(content: dict[str, Any]) -> dict[tuple[str, str], Tensor]:
    return {
        (model, key): tensor
        for model, state in content.items()
        if model.rstrip("0123456789") == "model"
        for key, tensor in state.items()
        if not key.endswith("_extra_state")
    }


def write_checkpoint(tensors: Mapping[str, Tensor], layout: CheckpointLayout, folder: Path) -> None:
    write_iteration(tensors, layout, iteration_folder(folder, 1), 1)
    (folder / TRACKER_FILE).write_text("1")


def write_iteration(
    tensors: Mapping[str, Tensor], layout: CheckpointLayout, folder: Path, iteration: int
) -> None:
    header = {
        "args": Namespace(**to_arguments(layout), params_dtype=tensors["model.norm.weight"].dtype),
        "checkpoint_version": 3.0,
        "iteration": iteration,
        "num_floating_point_operations_so_far": 0,
    }
    for rank in layout.ranks():
        path = layout.file(folder, rank)
        path.parent.mkdir(parents=True)
        torch.save(header | _models(tensors, layout, rank), path)


def _models(tensors: Mapping[str, Tensor], layout: CheckpointLayout, rank: Rank) -> dict[str, Any]:
    """A rank's state dicts, with the empty `_extra_state` that each linear layer expects."""
    models: dict[str, dict[str, Tensor | None]] = {}
    for entry in layout.entries(rank):
        state = models.setdefault(entry.model, {})
        # A copy, as a view would be saved with all the tensor that it is part of.
        shard = layout.tensor_of(entry, rank, tensors)
        state[entry.key] = shard.clone(memory_format=torch.contiguous_format)
        if linear := _HAS_EXTRA_STATE.fullmatch(entry.key):
            state[f"{linear[1]}._extra_state"] = None
        elif entry.key == "decoder.final_layernorm.weight":
            state["output_layer._extra_state"] = None
    return models
