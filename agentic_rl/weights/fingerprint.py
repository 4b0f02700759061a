"""Digests of a model's weights, tokenizer and config, which take seconds at any size."""

import hashlib
import json
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agentic_rl.errors import UserError
from agentic_rl.runtime.files import read_object
from agentic_rl.runtime.response_cache import fingerprint
from agentic_rl.weights.hf_folder import shard_files

_WINDOW_BYTES = 4096
_WINDOWS = 16_384  # in all, unless the model has more tensors than that
_READERS = 32  # on a network file system, the time goes in waiting for each read
_PROBE = "It's 123456, or  so!\n\n\tdef camelCase():\n    x = '你好。' Ünïcode 🙂"
# Saving a model again changes these, and nothing that it computes.
_INCIDENTAL = ("transformers_version", "_name_or_path", "dtype", "torch_dtype", "use_cache")


@dataclass(frozen=True)
class _Span:
    label: str
    start: int
    size: int


def weights_digest(folder: Path) -> str:
    """A digest of each tensor's name, type and shape, and of bytes from all along it.

    Every tensor is sampled, as a merged LoRA or a tuned expert changes only some. How the tensors
    are spread over files does not matter.
    """
    return _sampled({file: list(_tensors_in(file)) for file in shard_files(folder)})


def pieces_digest(folder: Path) -> str:
    """A digest of bytes from all along each file that a trainer's ranks have saved."""
    files = folder.glob("*.distcp")
    return _sampled({file: [_Span(file.name, 0, file.stat().st_size)] for file in files})


def mcore_digest(iteration: Path) -> str:
    """A digest of bytes from all along each rank's file in a Megatron checkpoint."""
    files = iteration.glob("mp_rank_*/model_optim_rng.pt")
    return _sampled({file: [_Span(file.parent.name, 0, file.stat().st_size)] for file in files})


def tokenizer_digest(tokenizer: Any) -> str:
    """A digest of what it does, as each version of transformers writes its files in another way."""
    return fingerprint([tokenizer.get_vocab(), tokenizer.encode(_PROBE, add_special_tokens=False)])


def config_digest(folder: Path) -> str:
    def essential(keys: dict[str, Any]) -> dict[str, Any]:
        kept = ((name, value) for name, value in keys.items() if name not in _INCIDENTAL)
        return {name: essential(v) if isinstance(v, dict) else v for name, v in kept}

    return fingerprint(essential(read_object(folder / "config.json")))


def _tensors_in(file: Path) -> Iterator[_Span]:
    """Where each tensor lies. safetensors' reader gives no offsets, and would fetch far more."""
    with file.open("rb") as opened:
        length = int.from_bytes(opened.read(8), "little")
        header = json.loads(opened.read(length))
    for name, tensor in header.items():
        if name != "__metadata__":
            start, end = tensor["data_offsets"]
            label = f"{name} {tensor['dtype']} {tensor['shape']}"
            yield _Span(label, 8 + length + start, end - start)


def _sampled(spans: dict[Path, list[_Span]]) -> str:
    windows = max(1, _WINDOWS // max(1, sum(map(len, spans.values()))))
    with ThreadPoolExecutor(_READERS) as pool:
        of_files = pool.map(lambda file: _read(file, spans[file], windows), spans)
        return fingerprint({label: own for found in of_files for label, own in found.items()})


def _read(file: Path, spans: list[_Span], windows: int) -> dict[str, str]:
    digests = {}
    try:
        with file.open("rb", buffering=0) as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_RANDOM)  # no reading ahead
            for span in spans:
                digest = hashlib.sha256(str(span.size).encode())
                for offset, size in _windows(span.size, windows):
                    digest.update(os.pread(opened.fileno(), size, span.start + offset))
                digests[span.label] = digest.hexdigest()
    except OSError as error:
        raise UserError(f"{file} cannot be read: {error.strerror}") from error
    return digests


def _windows(size: int, count: int) -> list[tuple[int, int]]:
    """Offsets and sizes: the whole if it is small, or the middles of `count` equal stretches."""
    if size <= count * _WINDOW_BYTES:
        return [(0, size)]
    middles = ((2 * n + 1) * size // (2 * count) for n in range(count))
    return [(middle - _WINDOW_BYTES // 2, _WINDOW_BYTES) for middle in middles]
