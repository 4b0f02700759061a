import copy
import csv
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentic_rl.core.errors import UserError
from agentic_rl.data.tasks import read_tasks

ROWS = [
    {"question": "一, 二; 三?", "answer": "007"},
    {"question": 'say "a"\nthen b', "answer": "1,5"},
]
CLEAN = 'question,answer\n"一, 二; 三?",007\n"say ""a""\nthen b","1,5"\n'
SEMICOLONS = 'question;answer\n"一, 二; 三?";007\n"say ""a""\nthen b";1,5\n'


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8", name="tasks.csv"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return list(read_tasks(tmp_path / name, lambda _: None))

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gbk"])
@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        SEMICOLONS,
        "sep=;\n" + SEMICOLONS,
        'question\tanswer\n一, 二; 三?\t007\n"say ""a""\nthen b"\t1,5',
        "\n" + CLEAN.replace("007\n", "007\n\n,\n") + " \n",
        "My tasks\n\n" + CLEAN,
        "Tasks, December;\n;\n" + SEMICOLONS,
        CLEAN.replace("question,answer", " question , answer,,").replace("007", "007,,"),
        CLEAN.replace("007\n", "007\nquestion,answer\n"),
    ],
)
def test_however_it_was_saved(read, text, encoding):
    assert read(text, encoding) == ROWS


def test_a_header_is_kept_and_found_in_any_case(read):
    task, _ = read(CLEAN.replace("question,answer", "Question,ANSWER"))
    for seen in (pickle.loads(pickle.dumps(task)), copy.deepcopy(task), task | {"id": 0}):
        assert list(seen)[:2] == ["Question", "ANSWER"]
        assert seen["answer"] == seen["ANSWER"] == seen.get("answer") == "007"
        assert "question" in seen
        assert seen.get("other", 1) == 1


def test_one_column_is_not_split_at_its_prose(read):
    assert read("question\nfirst; then\nx | y\n") == [
        {"question": q} for q in ("first; then", "x | y")
    ]


cell = st.text(',;\t|"\n ab1', min_size=1).filter(str.strip)


@given(st.lists(st.tuples(cell, cell), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_whatever_a_csv_writer_wrote(tmp_path_factory, rows, delimiter):
    path = tmp_path_factory.getbasetemp() / "written.csv"
    with path.open("w", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("q", "r"), *rows])
    assert list(read_tasks(path)) == [{"q": q, "r": r} for q, r in rows]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("q,a\n1,2\n1,2,3\n", r"line 3: 3 value\(s\) under the 2 column\(s\) of line 1"),
        ("q,a\n1,2\n3,4\nTotal\n", r"line 4: 1 value\(s\)"),
        ('q,a\n1,2\n"open,3\n4,5\n', "line 3: unexpected end of data"),
        ("q,a,q\n1,2,3\n", "line 1: two columns have the name 'q'"),
        ("question\nWhat is 1, 2?\nAnd 3, 4?\nAnd 5, 6?\n", "line 2: 2 value.*needs quotes"),
        ("q,a\n", "holds no tasks"),
    ],
)
def test_what_is_ambiguous_is_named(read, text, message):
    with pytest.raises(UserError, match=message):
        read(text)
