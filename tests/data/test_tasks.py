import json
import tracemalloc

import pyarrow as pa
import pyarrow.parquet
import pytest

from agentic_rl.data.tasks import HubDataset, read_tasks
from agentic_rl.errors import UserError
from tests.support.modelscope import modelscope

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
    assert list(read_tasks(tmp_path / "tasks.JSONL")) == ROWS


def test_parquet(tmp_path):
    pyarrow.parquet.write_table(pa.Table.from_pylist(ROWS), tmp_path / "tasks.parquet")
    assert list(read_tasks(tmp_path / "tasks.parquet")) == ROWS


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
        ("a.json", b'[{"a": 1},\n{"a": 2}\n', "line 3: .*the array's end is missing"),
        ("a.json", b'{"version": 1, "data": [{"a": 1}]}', "is one object"),
        ("a.json", b'{"a": {"0": 1}, "b": {"0": 2}}', "is one object"),
        ("a.jsonl", b'{}\n{"a": ' + b"[" * 10**5, "line 2: the task is nested too deeply"),
        ("a.jsonl", b'{}\n{"a": "' + b"x" * 2**24 + b'"}', "line 2: a task may have at most 16"),
        ("a.json", b'{"n": 2, "q": ["a", "b"]}', "is one object"),
        ("a.jsonl", b'[{"role": "user"}]\n[{"role": "user"}]', "line 2: a task must be an object"),
        ("a.jsonl", b"\n", "holds no tasks"),
        ("a.parquet", b"text", "not a Parquet file"),
        ("a.docx", b"", r"must end in \.jsonl"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_is_wrong_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=message):
        read_tasks(tmp_path / name)


@pytest.mark.parametrize("encoding", ["utf-8", "gbk", "utf-16-le"])
@pytest.mark.parametrize("plain_rows", [300, 1500])
def test_the_first_foreign_character_may_come_late(tmp_path, encoding, plain_rows):
    text = f'{{"q": "{"a" * 1000}"}}\n' * plain_rows + '{"q": "一加一等于几"}\n'
    (file := tmp_path / "a.jsonl").write_bytes(text.encode(encoding))
    assert read_tasks(file)[plain_rows] == {"q": "一加一等于几"}


def test_gbk_is_read_with_a_warning_and_other_encodings_need_naming(tmp_path, warnings):
    file = tmp_path / "tasks.jsonl"
    file.write_bytes('{"q": "一加一等于几"}\n'.encode("gbk"))
    assert list(read_tasks(file)) == [{"q": "一加一等于几"}]
    assert "read as GBK" in warnings[0]
    file.write_bytes('{"q": "a"}\n{"q": "Müller réalise"}\n'.encode("cp1252"))  # also valid GBK
    with pytest.raises(UserError, match=r"line 2: not utf-8.*data\.encoding"):
        read_tasks(file)
    assert read_tasks(file, encoding="cp1252")[1] == {"q": "Müller réalise"}


@pytest.mark.parametrize("saved", ["utf-8", "utf-8-sig", "utf-16"])
def test_unicode_is_not_read_in_the_encoding_named_for_another_file(tmp_path, saved, warnings):
    (file := tmp_path / "tasks.csv").write_text("q\nMüller\n", saved)
    assert read_tasks(file, encoding="cp1252")[:] == [{"q": "Müller"}]
    assert "not read as cp1252" in warnings[0]


def test_a_table_on_one_line_draws_a_warning(tmp_path, warnings):
    (file := tmp_path / "tasks.jsonl").write_text('{"data": [{"q": 1}, {"q": 2}]}')
    read_tasks(file)
    assert "is one object" in warnings[0]


def test_rows_stay_on_disk_and_outlive_an_edit(tmp_path):
    (file := tmp_path / "tasks.jsonl").write_text((json.dumps({"q": "x" * 500}) + "\n") * 20_000)
    tracemalloc.start()
    tasks = read_tasks(file)
    held, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    file.write_text("")
    assert held < 20 * len(tasks)
    assert peak < 5_000_000
    assert tasks[-1] == {"q": "x" * 500}
    assert tasks.place(19_999).endswith("tasks.jsonl, line 20000")


def test_modelscope(tmp_path, monkeypatch):
    card = "---\nconfigs:\n- config_name: main\n  data_files:\n  - {split: test, path: rows.jsonl}"
    files = {"rows.jsonl": f"{FIRST}\n{SECOND}\n", "README.md": card + "\n---\n"}
    files |= {"name.py": "raise SystemExit", "dataset_infos.json": '{"main": 1}'}
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    with modelscope(files, tmp_path, monkeypatch):
        assert list(read_tasks(HubDataset("owner/name", "main", "test", "modelscope"))) == ROWS


@pytest.mark.parametrize("indent", [None, 1])
def test_an_array_is_read_alike_wherever_its_chunks_end(tmp_path, monkeypatch, indent):
    rows = [{"q": 'a"\u4e00' * n, "more": [True, None, -1.5e-7, {}]} for n in range(20)]
    text = json.dumps(rows, indent=indent)
    broken = text[:-200] + text[-200:].replace("null", "nil")
    with pytest.raises(json.JSONDecodeError) as fault:
        json.loads(broken)
    monkeypatch.setattr("agentic_rl.data.json_files.MAX_ROW_BYTES", 5)
    for chunk in range(1, 40, 3):
        monkeypatch.setattr("agentic_rl.data.json_files._CHUNK_CHARS", chunk)
        (file := tmp_path / "tasks.json").write_text(text)
        assert list(read_tasks(file)) == rows
        file.write_text(broken)
        place = f"line {fault.value.lineno}, column {fault.value.colno}:"
        with pytest.raises(UserError, match=place):
            read_tasks(file)


@pytest.mark.parametrize("cut", ['{"q": "x', '{"q": ', '{"q": [1,'])
def test_a_cut_row_does_not_load_the_rest(tmp_path, cut):
    row = json.dumps({"q": "x" * 10_000}) + "\n"
    (file := tmp_path / "tasks.jsonl").write_text(f"{row}{cut}\n" + row * 2000)
    tracemalloc.start()
    with pytest.raises(UserError, match="starts on line 2"):
        read_tasks(file)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8_000_000


def calling(name, **arguments):
    call = {"function": {"name": name, "arguments": arguments}}
    schema = {
        "name": name,
        "parameters": {"properties": {k: {"type": "string"} for k in arguments}},
    }
    messages = [{"role": "assistant", "content": None, "tool_calls": [call]}]
    return {"messages": messages, "tools": [schema], "extra": {"note": None, "name": name}}


def test_arrow_adds_no_keys_to_calls_or_tools(tmp_path, monkeypatch):
    rows = [calling("search", query="x"), calling("write", content="y"), calling("wait")]
    (repository := tmp_path / "owner/name").mkdir(parents=True)
    pyarrow.parquet.write_table(pa.Table.from_pylist(rows), repository / "train.parquet")
    assert list(read_tasks(repository / "train.parquet")) == rows
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    from_hub = read_tasks(HubDataset("owner/name", None, "train"))
    assert (list(from_hub), from_hub[1]) == (rows, rows[1])
