import bz2
import gzip
import lzma

import pyarrow as pa
import pytest

from agentic_rl.data.tasks import read_tasks
from agentic_rl.errors import UserError
from tests.support.jobs import write_rows

COMPRESS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    "lz4": lambda data: pa.compress(data, "lz4", asbytes=True),
}


@pytest.mark.parametrize("suffix", COMPRESS)
def test_a_compressed_file_reads_like_its_contents_unless_it_is_cut(tmp_path, suffix):
    file = tmp_path / f"tasks.TSV.{suffix}"
    file.write_bytes(whole := COMPRESS[suffix]("q\tn\r\né,ü\t007\r\n".encode("utf-16")))
    assert list(read_tasks(file)) == [{"q": "é,ü", "n": "007"}]
    file.write_bytes(whole[:-9])
    with pytest.raises(UserError, match=f"tasks.TSV.{suffix} cannot be read"):
        read_tasks(file)


@pytest.mark.parametrize("pattern", ["", "**/part-*.jsonl"])
def test_shards_come_in_the_order_of_their_numbers(tmp_path, pattern):
    folder = tmp_path / "set [v2]"
    for number in (10, 9, 1):
        write_rows(folder / f"data/part-{number}.jsonl", [{"n": number}] * 2)
    for name in ("README.md", "_SUCCESS", ".gitattributes", "data/._part-1.jsonl"):
        (folder / name).write_text("not tasks")
    write_rows(folder / "_temporary/0/attempt.jsonl", [{"n": 0}])
    tasks = read_tasks(folder / pattern)
    assert [task["n"] for task in tasks] == [1, 1, 9, 9, 10, 10]
    assert tasks.place(3) == f"{folder}/data/part-9.jsonl, line 2"


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["train-0.jsonl", "test-0.jsonl"], "several splits, such as test-0.jsonl and train-0"),
        (["train/a.jsonl", "validation/a.jsonl"], "several splits"),
        (["data-0.arrow", "state.json"], "several formats"),
        (["README.md"], "has no files"),
    ],
)
def test_a_folder_that_is_not_one_set_is_refused(tmp_path, names, message):
    for name in names:
        write_rows(tmp_path / name, [{"q": 1}])
    with pytest.raises(UserError, match=message):
        read_tasks(tmp_path)
