import json

import pytest
import yaml
from transformers import AutoTokenizer

from agentic_rl.cli.main import main
from agentic_rl.compat.mindspeed.tokenized import (
    IndexedSequences,
    TokenizedTasks,
    column_files,
    index_file,
)
from agentic_rl.errors import UserError
from agentic_rl.weights.hub import model_folder

ROWS = [
    {"problem": "7 + 5?", "hint": "Add.", "answer": [12], "level": "easy"},
    {"problem": "还剩多少个", "answer": "", "level": "hard"},
    {"problem": "long " * 200, "hint": "", "answer": "0", "level": "hard"},
]


@pytest.fixture
def preprocess(tiny, tmp_path):
    (tmp_path / "rows.json").write_text(json.dumps(ROWS))

    def preprocess(status=0, **changes):
        keys = {
            "input": str(tmp_path / "rows.json"),
            "tokenizer_name_or_path": str(tiny()),
            "output_prefix": str(tmp_path / "data"),
            "prompt_type": "qwen",
            "workers": 8,
            "map_keys": {"prompt": "problem", "query": "hint", "response": "answer", "system": ""},
            "dataset_additional_keys": ["labels", "level"],
        }
        (tmp_path / "data.yaml").write_text(yaml.safe_dump(keys | changes))
        assert main(["preprocess", "--config-path", str(tmp_path / "data.yaml")]) == status
        return tmp_path / "data"

    return preprocess


@pytest.fixture
def read(tiny):
    return lambda prefix, limit=None: TokenizedTasks(
        prefix, AutoTokenizer.from_pretrained(tiny()), limit
    )


def test_tasks_come_back_as_text_without_those_that_are_too_long(preprocess, read, capsys):
    expected = [
        {"question": "7 + 5?\nAdd.", "ground_truth": "12", "level": "easy"},
        {"question": "还剩多少个", "ground_truth": "", "level": "hard"},
    ]
    assert list(read(preprocess(seq_length=200, pack=False))) == expected
    printed = capsys.readouterr()
    assert "1 reached seq_length" in printed.out
    assert printed.err.endswith("no effect here: pack\n")
    tasks = read(preprocess(), limit=200)
    assert list(tasks) == expected
    assert tasks.doubts() == ["1 prompt(s) reach rollout.max_prompt_tokens; left out"]
    assert len(read(preprocess(prompt_type="empty")).doubts()) == 1


@pytest.mark.slow
def test_mindspeeds_own_files_are_read_and_written_exactly(mindspeed_files, preprocess, tmp_path):
    model = model_folder("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer, theirs = AutoTokenizer.from_pretrained(model), mindspeed_files / "dataset/data"
    rows = json.loads(theirs.with_name("source.json").read_bytes())
    tasks = TokenizedTasks(theirs, tokenizer, None)
    instruction = tasks[0]["question"].removesuffix(rows[0]["problem"])
    assert "<think>" in instruction
    assert list(tasks) == [
        {"question": (instruction + row["problem"]).strip(), "ground_truth": row["answer"]}
        for row in rows
    ]

    first = tokenizer.decode(IndexedSequences(index_file(theirs, "input_ids"))[0])
    system, end, user = first.replace(rows[0]["problem"], "{{content}}").partition("<|im_end|>\n")
    template = {
        "name": "theirs",
        "format_prefix": {"slots": [system + end]},
        "format_user": {"slots": [user]},
    }
    (tmp_path / "templates.json").write_text(json.dumps([template]))
    ours = preprocess(
        input=str(theirs.with_name("source.json")),
        tokenizer_name_or_path=str(model),
        prompt_type="theirs",
        prompt_type_path=str(tmp_path / "templates.json"),
        map_keys={"prompt": "problem", "query": "", "response": "answer"},
        dataset_additional_keys=["labels"],
    )
    contents = [{f.name: f.read_bytes() for f in column_files(prefix)} for prefix in (ours, theirs)]
    assert contents[0] == contents[1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"map_keys": {"prompt": "problem"}}, "no column 'input', only answer, hint"),
        ({"dataset_additional_keys": ["hint"]}, "row 2: hint has no value"),
        ({"prompt_type": "qwen_r2"}, "qwen_r2 is unknown"),
        ({"handler_name": "Other"}, "handler_name: Input should be"),
        ({"seq_length": 2}, "reaches seq_length"),
        ({"input": "nowhere.json"}, "nowhere.json cannot be read"),
    ],
)
def test_a_fault_is_named_and_nothing_is_written(preprocess, capsys, changes, message):
    assert column_files(preprocess(status=1, **changes)) == []
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("suffix", "kept", "message"),
    [
        (".bin", -4, "has 8 bytes, and its index describes 12"),
        (".idx", -4, "is cut short"),
        (".idx", 5, "is not a"),
    ],
)
def test_a_truncated_file_is_named(preprocess, read, suffix, kept, message):
    file = index_file(prefix := preprocess(), "labels").with_suffix(suffix)
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(UserError, match=f"{file} {message}"):
        read(prefix)


def test_columns_of_different_data_sets_are_refused(preprocess, read, capsys):
    prefix = preprocess()
    level = {file: file.read_bytes() for file in column_files(prefix) if "level" in file.name}
    preprocess(status=1, dataset_additional_keys=[])
    assert "would be read as part of the new data set" in capsys.readouterr().err
    preprocess(seq_length=200)
    for file, content in level.items():
        file.write_bytes(content)
    with pytest.raises(UserError, match=r"level_document\.idx has 3 rows, and input_ids has 2"):
        read(prefix)


def test_ids_of_a_larger_tokenizer_are_refused(preprocess, read):
    file = index_file(prefix := preprocess(), "labels").with_suffix(".bin")
    file.write_bytes((151643).to_bytes(4, "little") + file.read_bytes()[4:])
    with pytest.raises(UserError, match=f"{file} has ids from .* another tokenizer"):
        read(prefix)
