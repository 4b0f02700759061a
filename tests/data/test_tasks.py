import json

import pyarrow as pa
import pyarrow.parquet
import pytest

from agentic_rl.core.errors import UserError
from agentic_rl.data.tasks import HubDataset, read_tasks

ROWS = [{"question": "一加一?\u2028", "answer": "007"}, {"question": "b", "answer": "2"}]
FIRST, SECOND = (json.dumps(row, ensure_ascii=False) for row in ROWS)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        f"{FIRST}\n{SECOND}",
        f"\r\n{FIRST}\r\n\r\n{SECOND}\r\n",
        f"{FIRST}\n\ufeff{SECOND}\n",
        json.dumps(ROWS, indent=2),
    ],
    ids=["lines", "windows", "joined", "array"],
)
def test_json_however_it_was_saved(tmp_path, text, encoding):
    (tmp_path / "tasks.JSONL").write_bytes(text.encode(encoding))
    assert read_tasks(tmp_path / "tasks.JSONL") == ROWS


def test_parquet(tmp_path):
    pyarrow.parquet.write_table(pa.Table.from_pylist(ROWS), tmp_path / "tasks.parquet")
    assert read_tasks(tmp_path / "tasks.parquet") == ROWS


def test_a_hub_data_set(tmp_path, monkeypatch):
    # `datasets` takes a folder of this name for the repository, so no network is needed.
    repository = tmp_path / "owner/name"
    repository.mkdir(parents=True)
    (repository / "rows.jsonl").write_text(f"{FIRST}\n{SECOND}\n")
    card = "---\nconfigs:\n- config_name: main\n  data_files:\n  - {split: test, path: rows.jsonl}"
    (repository / "README.md").write_text(card + "\n---\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    assert list(read_tasks(HubDataset("owner/name", "main", "test"))) == ROWS
    with pytest.raises(UserError, match=r"owner/name:main:train cannot be loaded.*Unknown split"):
        read_tasks(HubDataset("owner/name", "main", "train"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"a": 1}\n{"a": oops}\n', r"a\.jsonl, line 2, column 7: invalid JSON"),
        ("a.jsonl", b'{"a": 1}\n\n"text"\n', r"a\.jsonl, line 3: a task must be an object"),
        ("a.jsonl", f"{SECOND}\n{FIRST}".encode("gbk", "ignore"), "line 2: not utf-8"),
        ("a.jsonl", b"\n", "holds no tasks"),
        ("a.parquet", b"text", "not a Parquet file"),
        ("a.docx", b"", r"must end in \.jsonl"),
    ],
)
def test_what_is_wrong_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_tasks(tmp_path / name)
