"""Reading and writing weights as a Hugging Face folder holds them."""

import json
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from agentic_rl.errors import UserError
from agentic_rl.runtime.files import read_object, write_object
from agentic_rl.weights.transports import NamedTensors, in_buckets

_SINGLE_FILE = "model.safetensors"
_INDEX_FILE = "model.safetensors.index.json"
# What new weights outdate: the old ones in any format, and a trainer's state for them.
_WEIGHT_FILES = (
    *("model*.safetensors", "*.safetensors.index.json", "pytorch_model*", "consolidated*"),
    *("tf_model*", "flax_model*", "rust_model*", "*.gguf", "*.onnx", "*.onnx_data", "*.tflite"),
    *("optimizer.*", "scheduler.pt", "rng_state*.pth", "latest_checkpointed_iteration.txt"),
)
_TENSOR_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".distcp", ".gguf", ".onnx")
_SHARD_BYTES = 4 * 2**30
# Some checkpoints store a tied head a second time, or the rotary frequencies.
_REDUNDANT = re.compile(r"^lm_head\.weight$|\.rotary_emb\.inv_freq$")


class WeightFiles(Mapping[str, Tensor]):
    """A folder's tensors by name, each read only when asked for."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._files = {name: file for file in shard_files(folder) for name in _names_in(file)}

    def __getitem__(self, name: str) -> Tensor:
        with safe_open(self._files[name], framework="pt") as file:
            tensor: Tensor = file.get_tensor(name)
        return tensor

    def __contains__(self, name: object) -> bool:
        return name in self._files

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

    def strays(self) -> list[Path]:
        """Files that transformers skips and vLLM loads: it takes the index's, or else all."""
        loaded = _indexed(self.folder) or self.folder.glob("*.safetensors")
        return sorted(set(loaded) - set(self._files.values()))

    def shapes(self) -> dict[str, list[int]]:
        return self._from_headers(lambda tensor: tensor.get_shape())

    def eight_bit(self) -> set[str]:
        types = self._from_headers(lambda tensor: tensor.get_dtype())
        return {name for name, kind in types.items() if kind.startswith(("F8", "I8", "U8"))}

    def _from_headers(self, read: Callable[[Any], Any]) -> dict[str, Any]:
        found: dict[str, Any] = {}
        for path in set(self._files.values()):
            with safe_open(path, framework="pt") as file:
                found |= {name: read(file.get_slice(name)) for name in file.keys()}  # noqa: SIM118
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
    """Whether the folder holds weights in any format, whole or not. An index alone is none."""
    return any(_is_weights(file) and file.suffix != ".json" for file in folder.iterdir())


def _is_weights(file: Path) -> bool:
    return any(map(file.match, _WEIGHT_FILES))


def shard_files(folder: Path) -> list[Path]:
    if (folder / _SINGLE_FILE).exists():
        return [folder / _SINGLE_FILE]
    if not (folder / _INDEX_FILE).exists():
        raise UserError(f"{folder} has no {_SINGLE_FILE} or {_INDEX_FILE}")
    return _indexed(folder)


def _indexed(folder: Path) -> list[Path]:
    """The files that the folder's index lists; none without an index."""
    if not (index := folder / _INDEX_FILE).exists():
        return []
    try:
        names = json.loads(index.read_bytes())["weight_map"].values()
        return sorted({folder / name for name in names})
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{index} cannot be read as an index: {error!r}") from error


def _names_in(path: Path) -> list[str]:
    try:
        with safe_open(path, framework="pt") as file:
            return list(file.keys())
    except (SafetensorError, OSError) as error:
        raise UserError(f"{path} cannot be read as weights: {error}") from error


@contextmanager
def writing_weights(place: Path) -> Iterator[None]:
    """Turns a failed write into a `UserError`; torch and safetensors each have their own errors."""
    try:
        yield
    except (OSError, RuntimeError, SafetensorError) as error:
        raise UserError(f"cannot write {place}: {error}") from error


def write_weights(tensors: NamedTensors, folder: Path, shard_bytes: int = _SHARD_BYTES) -> None:
    """Writes a shard at a time, and nothing if there are no tensors."""
    weight_map: dict[str, str] = {}
    total_size = number = 0
    for number, shard in enumerate(in_buckets(_on_host(tensors), shard_bytes), start=1):
        file = f"model-{number:05d}.safetensors"
        with writing_weights(folder / file):
            folder.mkdir(parents=True, exist_ok=True)
            save_file(shard, folder / file, metadata={"format": "pt"})
        weight_map |= dict.fromkeys(shard, file)
        total_size += sum(tensor.nbytes for tensor in shard.values())
    with writing_weights(folder):
        if number == 1:
            (folder / file).rename(folder / _SINGLE_FILE)
        elif number:
            index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
            (folder / _INDEX_FILE).write_text(json.dumps(index, indent=2))


def _on_host(tensors: NamedTensors) -> Iterable[tuple[str, Tensor]]:
    # A copy, because safetensors refuses tensors that are views of one buffer.
    return ((name, tensor.to("cpu", copy=True).contiguous()) for name, tensor in tensors)


def model_files(source: Path) -> list[Path]:
    """The paths, within a model folder, of all that stays true when its weights change.

    A subfolder with tensors is another copy of the model, an adapter or a run, and is left out.
    """
    weights = set(_indexed(source))
    found = []
    for entry in _visible(source.iterdir(), source):
        inside = _visible(entry.rglob("*"), source) if entry.is_dir() else [entry]
        if not (entry.is_dir() and any(file.suffix in _TENSOR_SUFFIXES for file in inside)):
            found += [f for f in inside if f.is_file() and not _is_weights(f) and f not in weights]
    return [file.relative_to(source) for file in found]


def _visible(paths: Iterable[Path], root: Path) -> list[Path]:
    """The paths that are not hidden. Hidden files are caches, version control or secrets."""
    return sorted(p for p in paths if not any(n.startswith(".") for n in p.relative_to(root).parts))


def copy_model_files(source: Path, folder: Path, dtype: torch.dtype) -> None:
    """All that a model folder holds beside its weights, unchanged but for the config's dtype."""
    holder = folder.resolve().parents  # the target may lie inside the source, as a run's does
    for name in model_files(source):
        if (source / name.parts[0]).resolve() not in holder:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, folder / name)
    config, name_of_type = read_object(source / "config.json"), str(dtype).removeprefix("torch.")
    for part in (config, *(part for key, part in config.items() if key.endswith("_config"))):
        if isinstance(part, dict):  # transformers 4 reads torch_dtype
            part |= {key: name_of_type for key in ("dtype", "torch_dtype") if key in part}
    write_object(folder / "config.json", config | {"dtype": name_of_type})
