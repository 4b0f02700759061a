"""A checkpoint of any layout, seen as Hugging Face's tensors."""

from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from agentic_rl.core.errors import UserError
from agentic_rl.weights.checkpoint.arguments import from_arguments, model_arguments, sizes_config
from agentic_rl.weights.checkpoint.layout import (
    TRACKER_FILE,
    CheckpointLayout,
    Entry,
    Rank,
    iteration_folder,
)
from agentic_rl.weights.checkpoint.rank_file import read_rank_file
from agentic_rl.weights.mcore_names import hf_names
from agentic_rl.weights.shapes import hf_shapes


class McoreCheckpoint(Mapping[str, Tensor]):
    """Every file is checked at once. A tensor is put together only when it is asked for."""

    def __init__(self, folder: Path, config: PreTrainedConfig | None = None) -> None:
        self.folder = _latest_iteration(folder)
        self.layout = _read_layout(self.folder, config)
        self._shapes = hf_shapes(self.layout.config)
        self._blanks = {n: torch.empty(shape, device="meta") for n, shape in self._shapes.items()}
        # For each mcore tensor and each part of it: the first file that has it, and its view there.
        self._parts: dict[str, dict[int, tuple[Path, Tensor]]] = defaultdict(dict)
        for rank in self.layout.ranks():
            self._add(rank)
        self._made_from = {hf_name: name for name in self._parts for hf_name in hf_names(name)}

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
