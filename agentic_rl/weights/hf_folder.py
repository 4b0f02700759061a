"""Reading and writing weights as a Hugging Face folder holds them."""

import json
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from agentic_rl.core.errors import UserError
from agentic_rl.weights.buckets import NamedTensors, in_buckets

MODEL_FILES = (
    *("config.json", "generation_config.json", "chat_template.*", "tokenizer*.*"),
    *("vocab.json", "merges.txt", "added_tokens.json", "special_tokens_map.json"),
    "*processor_config.json",
)
_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
_WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin", "*.gguf")
_SHARD_BYTES = 4 * 2**30
# Some checkpoints store a tied head a second time, or the rotary frequencies.
_REDUNDANT = re.compile(r"^lm_head\.weight$|\.rotary_emb\.inv_freq$")


class WeightFiles(Mapping[str, Tensor]):
    """A folder's tensors by name, each read only when asked for."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._files = {name: file for file in _shards(folder) for name in _names_in(file)}

    def __getitem__(self, name: str) -> Tensor:
        with safe_open(self._files[name], framework="pt") as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor

    def __iter__(self) -> Iterator[str]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)

    def require_exactly(self, names: set[str]) -> None:
        """Refuse a folder that lacks one of these tensors, or has one that nothing would use."""
        missing = names - self._files.keys()
        unused = {name for name in self._files.keys() - names if not _REDUNDANT.search(name)}
        for problem, found in (("lacks", missing), ("has no place for", unused)):
            if found:
                raise UserError(
                    f"the model in {self.folder} {problem} {len(found)} tensor(s), such as "
                    f"{min(found)}: its weights do not match its config.json"
                )

    def shapes(self) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        for path in set(self._files.values()):
            with safe_open(path, framework="pt") as file:
                found |= {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
        return found

    def require_shapes(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self.require_exactly(set(shapes))
        found = self.shapes()
        for name, shape in shapes.items():
            if found[name] != list(shape):
                raise UserError(
                    f"{self._files[name]}: {name} has shape {found[name]}, "
                    f"but config.json implies {list(shape)}"
                )


def has_weights(folder: Path) -> bool:
    """Whether the folder holds weights in any format, whole or not."""
    return any(file.match(pattern) for file in folder.iterdir() for pattern in _WEIGHT_FILES)


def _shards(folder: Path) -> list[Path]:
    if (folder / _SINGLE_FILE).exists():
        return [folder / _SINGLE_FILE]
    if not (folder / _INDEX_FILE).exists():
        raise UserError(f"{folder} has no {_SINGLE_FILE} or {_INDEX_FILE}")
    try:
        weight_map = json.loads((folder / _INDEX_FILE).read_bytes())["weight_map"]
    except (OSError, ValueError, KeyError) as error:
        raise UserError(f"{folder / _INDEX_FILE} cannot be read as an index: {error!r}") from error
    return [folder / name for name in sorted(set(weight_map.values()))]


def _names_in(path: Path) -> list[str]:
    try:
        with safe_open(path, framework="pt") as file:
            return list(file.keys())
    except (SafetensorError, OSError) as error:
        raise UserError(f"{path} cannot be read as weights: {error}") from error


@contextmanager
def writing_weights(place: Path) -> Iterator[None]:
    """torch and safetensors each have an error of their own for a full disk."""
    try:
        yield
    except (OSError, RuntimeError, SafetensorError) as error:
        raise UserError(f"cannot write {place}: {error}") from error


def write_weights(tensors: NamedTensors, folder: Path, shard_bytes: int = _SHARD_BYTES) -> None:
    """Holds one shard in memory at a time. Given no tensors, it writes nothing."""
    weight_map: dict[str, str] = {}
    total_size = number = 0
    for number, shard in enumerate(in_buckets(_on_host(tensors), shard_bytes), start=1):
        file = f"model-{number:05d}.safetensors"
        with writing_weights(folder / file):
            folder.mkdir(parents=True, exist_ok=True)
            save_file(shard, folder / file, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(shard, file)
        total_size += sum(tensor.nbytes for tensor in shard.values())
    if number == 1:
        (folder / file).rename(folder / _SINGLE_FILE)
    elif number:
        index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
        (folder / _INDEX_FILE).write_text(json.dumps(index, indent=2))


def _on_host(tensors: NamedTensors) -> Iterable[tuple[str, Tensor]]:
    # A copy, because safetensors refuses tensors that are views of one buffer.
    return ((name, tensor.to("cpu", copy=True).contiguous()) for name, tensor in tensors)


def copy_model_files(source: Path, folder: Path, dtype: torch.dtype) -> None:
    """All that a model folder holds beside its weights, unchanged but for the config's dtype."""
    folder.mkdir(parents=True, exist_ok=True)
    for file in (file for pattern in MODEL_FILES for file in source.glob(pattern)):
        shutil.copyfile(file, folder / file.name)
    config = json.loads((source / "config.json").read_bytes())
    config["dtype"] = str(dtype).removeprefix("torch.")
    if "torch_dtype" in config:  # which transformers 4 reads
        config["torch_dtype"] = config["dtype"]
    (folder / "config.json").write_text(json.dumps(config, indent=2))
