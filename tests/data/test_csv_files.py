import copy
import csv
import pickle

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from agentic_rl.data.tasks import read_tasks
from agentic_rl.errors import UserError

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
        return list(read_tasks(tmp_path / name))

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
        CLEAN.replace("007\n", '007\n"Question","Answer"\n'),
        'question, answer\n"一, 二; 三?", 007\n"say ""a""\nthen b", "1,5"\n',
        SEMICOLONS.replace("n;a", "n;;;a").replace('";', '";;;'),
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
    lines = [line for line in path.read_text().splitlines() if line.strip()]
    is_plain_too = {line.count("\t") for line in lines} == {1} and delimiter == "\t"
    assume(not is_plain_too or not any("\n" in q + r for q, r in rows))
    assert list(read_tasks(path)) == [{"q": q, "r": r} for q, r in rows]


def test_a_tsv_without_quoting_keeps_its_quotes(read):
    assert read('q\ta\n"Hi" she said\t5"\n', name="a.tsv") == [{"q": '"Hi" she said', "a": '5"'}]


def test_a_title_is_told_from_a_header(read):
    assert read("Tasks,\nQuestion?,Cost ($)\nWhy,1\n") == [{"Question?": "Why", "Cost ($)": "1"}]
    assert read(",q\nfirst,Why\nsecond,How\n")[0] == {"": "first", "q": "Why"}


def test_joined_files_and_a_row_of_totals(tmp_path):
    (tmp_path / "a.csv").write_text('\ufeff"q",a\nx,1\n\ufeff"q",a\nTotal:,1\n', "utf-8")
    with pytest.raises(UserError, match="line 4 looks like a row of totals"):
        read_tasks(tmp_path / "a.csv")
    (tmp_path / "a.csv").write_text('\ufeff"q",a\nTotal:,1\n\ufeff"q",a\nx,1\n', "utf-8")
    assert len(read_tasks(tmp_path / "a.csv")) == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("q,a\n1,2\n1,2,3\n", r"line 3: 3 value\(s\) under the 2 column\(s\) of line 1"),
        ("q,a\n1,2\n3,4\nTotal\n", r"line 4: 1 value\(s\)"),
        ('q,a\n1,2\n"open,3\n4,5\n', "line 3: unexpected end of data"),
        ("q,a,q\n1,2,3\n", "line 1: two columns have the name 'q'"),
        ("question\nWhat is 1, 2?\nAnd 3, 4?\nAnd 5, 6?\n", "line 2: 2 value.*needs quotes"),
        ("question\nHello, world\nYes, please\n", "line 2: 2 value.*needs quotes"),
        ('q\ta\n"Open\t1\n5 feet 2"\t2\n', "line 2: this quote may open a value"),
        ("q,a\n1,2\na,q\n2,1\n", "line 3: the header comes again, in another order"),
        ("q,,a\n1,x,2\n", "line 2: column 2 has no name"),
        ("q,a\n", "holds no tasks"),
    ],
)
def test_what_is_ambiguous_is_named(read, text, message):
    with pytest.raises(UserError, match=message):
        read(text)
