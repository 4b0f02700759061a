import shlex
from pathlib import Path

import pytest

from agentic_rl.cli.main import main
from tests.support.jobs import REPOSITORY, load_config


def test_the_project_is_the_quickstart_in_a_folder_of_its_own(tmp_path):
    assert main(["init", str(tmp_path / "new/project")]) == 0
    ours = load_config(tmp_path / "new/project/params.yaml", []).flat()
    quickstart = load_config(REPOSITORY / "configs/quickstart.yaml", []).flat()
    paths = {key for key in ours if ours[key] != quickstart[key]}
    assert paths == {"data.train", "data.eval", "agent.path", "run.dir"}
    assert all(Path(ours[key]).is_relative_to(tmp_path / "new/project") for key in paths)
    for key in paths - {"run.dir"}:
        copy, original = (Path(keys[key].removesuffix(":solve")) for keys in (ours, quickstart))
        assert copy.read_bytes() == original.read_bytes()


def test_the_printed_commands_can_be_pasted(tmp_path, capsys):
    main(["init", str(tmp_path / "my agent's")])
    lines = capsys.readouterr().out.partition("Next:\n")[2].splitlines()
    flag = ["--config-path", str(tmp_path / "my agent's/params.yaml")]
    assert [shlex.split(line, comments=True) for line in lines] == [
        ["agentic_rl", *command, *flag] for command in (["check"], ["rollout"], [])
    ]


@pytest.mark.parametrize("make", [Path.write_text, Path.symlink_to])
def test_with_one_file_in_the_way_nothing_is_written(tmp_path, capsys, make):
    make(tmp_path / "test.jsonl", "mine")
    assert main(["init", str(tmp_path)]) == 1
    assert "already has test.jsonl" in capsys.readouterr().err
    assert [file.name for file in tmp_path.iterdir()] == ["test.jsonl"]


@pytest.mark.parametrize(
    ("before", "after"),
    [(None, ".env\nruns/\n__pycache__/\n"), ("runs/\n*.o", "runs/\n*.o\n.env\n__pycache__/\n")],
)
def test_keys_and_runs_stay_out_of_git(tmp_path, before, after):
    if before:
        (tmp_path / ".gitignore").write_text(before)
    assert main(["init", str(tmp_path)]) == 0
    assert (tmp_path / ".gitignore").read_text() == after


def test_a_file_in_place_of_the_folder_is_named(tmp_path, capsys):
    (tmp_path / "notes").write_text("mine")
    assert main(["init", str(tmp_path / "notes")]) == 1
    assert f"cannot write to {tmp_path / 'notes'}" in capsys.readouterr().err
