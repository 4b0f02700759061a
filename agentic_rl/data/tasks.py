"""Reading tasks from files or a hub data set. A row reaches the agent as it was written.

A call to `search(query)` would otherwise gain `"url": null` from a row that calls `read(url)`.
"""

import hashlib
import io
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from agentic_rl.core.episode import Task
from agentic_rl.data.csv_files import read_csv
from agentic_rl.data.json_files import read_json
from agentic_rl.data.shards import CSV, JSON, PARQUET, decompressed, format_of, shard_files
from agentic_rl.data.store import Numbered, TaskStore
from agentic_rl.errors import UserError
from agentic_rl.runtime.encoding import encoding_of
from agentic_rl.runtime.hub import Hub, commit_of, from_modelscope

_PARQUET_BATCH_ROWS = 1024
# A loading script, and ModelScope's description, which `datasets` would take for its own.
_NOT_DATA = ["*.py", "dataset_infos.json"]
_TOOL_COLUMNS = ("tools", "functions")
_ROLE_KEYS = {"role", "from"}


@dataclass(frozen=True)
class HubDataset:
    name: str
    subset: str | None
    split: str
    hub: Hub = "huggingface"
    revision: str | None = None  # a commit on Hugging Face

    def __str__(self) -> str:
        return ":".join(part for part in (self.name, self.subset, self.split) if part)


def read_tasks(source: Path | HubDataset, encoding: str | None = None) -> Sequence[Task]:
    """Returns the tasks. A file is read whole now, so that a bad row shows before the run."""
    tasks = _read_files(source, encoding) if isinstance(source, Path) else _read_hub(source)
    if not len(tasks):
        raise UserError(f"{source} holds no tasks")
    return tasks


def canonical_rows(tasks: Sequence[Task]) -> Iterator[bytes]:
    """Each task in one spelling, whatever its file's format and the order of its keys."""
    encode = json.JSONEncoder(sort_keys=True, default=_as_text).encode
    rows: Iterator[Task] = iter(tasks)
    if with_format := getattr(tasks, "with_format", None):  # a hub's, whose images need no decoding
        batches = with_format("arrow").iter(_PARQUET_BATCH_ROWS)
        rows = (row for batch in batches for row in _rows_of(batch))
    return (encode(row).encode() for row in rows)


def _as_text(value: Any) -> str:
    """A stable text for a value. An image's or array's `str` has its address, or omits a part."""
    data = value.tobytes() if hasattr(value, "tobytes") else value
    return hashlib.sha256(data).hexdigest() if isinstance(data, bytes) else str(data)


def revision_of(tasks: Sequence[Task]) -> str | None:
    """The commit that the tasks came from, if they are a Hugging Face data set's."""
    if isinstance(tasks, TaskStore):
        return None if tasks.original is None else revision_of(tasks.original)
    files = getattr(tasks, "cache_files", None)
    return commit_of(Path(files[0]["filename"]).parent) if files else None


def _read_files(path: Path, named_encoding: str | None) -> TaskStore:
    store = TaskStore()
    for shard in shard_files(path):
        if (suffix := format_of(shard)) not in (known := (*JSON, *CSV, PARQUET)):
            raise UserError(f"{shard}: a task file must end in {', '.join(known)}")
        try:
            with decompressed(shard) as file:
                if suffix == PARQUET:
                    store.add(_read_parquet(file, shard), str(shard), "row")
                else:
                    store.add(_read_text(file, shard, named_encoding), str(shard), "line")
        except OSError as error:
            raise UserError(f"{shard} cannot be read: {error}") from error
    return store


def _read_text(file: IO[bytes], path: Path, named_encoding: str | None) -> Iterator[Numbered]:
    encoding = encoding_of(file, path, "save it as UTF-8, or set data.encoding", named_encoding)
    file.seek(0)
    # A line break inside a quoted value is the same whichever system saved the file.
    with io.TextIOWrapper(file, encoding) as text:
        yield from (read_json if format_of(path) in JSON else read_csv)(text, path)


def _read_parquet(file: IO[bytes], path: Path) -> Iterator[Numbered]:
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(file).iter_batches(_PARQUET_BATCH_ROWS)
        yield from enumerate((row for batch in batches for row in _rows_of(batch)), start=1)
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} is not a Parquet file: {error}") from error


def _rows_of(batch: Any) -> Iterator[Task]:
    columns = without_added_nulls(batch.to_pydict(), batch.schema)
    return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))


def _read_hub(source: HubDataset) -> Any:
    import datasets

    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # a request that downloads nothing
    try:
        name, revision = source.name, source.revision
        if source.hub == "modelscope":
            name, revision = str(from_modelscope(name, "dataset", ignore_patterns=_NOT_DATA)), None
        rows = datasets.load_dataset(name, source.subset, split=source.split, revision=revision)
    except Exception as error:  # the hubs' clients have no common base for their errors
        raise UserError(
            f"the data set {source} cannot be loaded ({type(error).__name__}: {error}). "
            "Without access to the hub, give the path of a local file"
        ) from error
    return rows.with_transform(partial(without_added_nulls, schema=rows.features.arrow_schema))


def without_added_nulls(columns: dict[str, list[Any]], schema: pa.Schema) -> dict[str, list[Any]]:
    """A batch of rows, by column, with no null fields in its tools or inside its messages."""
    restored = dict(columns)
    for name, values in columns.items():
        kind = schema.field(name).type
        if name in _TOOL_COLUMNS:
            restored[name] = [_restored(value, kind) for value in values]
        elif _holds_messages(kind):
            fields = kind.value_type
            restored[name] = [row and [_message(m, fields) for m in row] for row in values]
    return restored


def _holds_messages(kind: pa.DataType) -> bool:
    item = getattr(kind, "value_type", None)
    return isinstance(item, pa.StructType) and any(field.name in _ROLE_KEYS for field in item)


def _message(message: dict[str, Any] | None, fields: pa.StructType) -> dict[str, Any] | None:
    """A message without nested nulls. Its own stay, as `"content": null` is usual with a call."""
    return message and {k: _restored(v, fields.field(k).type) for k, v in message.items()}


def _restored(value: Any, kind: pa.DataType) -> Any:
    """A value without its structs' nulls. Those in JSON text or in a map are the row's own."""
    if isinstance(value, dict) and isinstance(kind, pa.StructType):
        return {k: _restored(v, kind.field(k).type) for k, v in value.items() if v is not None}
    if isinstance(value, list) and isinstance(kind, pa.MapType):
        return {key: _restored(item, kind.item_type) for key, item in value}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_restored(item, kind.value_type) for item in value]
    return value
