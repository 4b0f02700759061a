import shutil

import pytest

from agentic_rl.app.fingerprints import code_digest

FILES = {
    "agent.py": """
import importlib, json, numpy
import plain
from tools.search import find
from spaces import inner
async def solve(task, chat):
    "Solves it."
    import lazy
    importlib.import_module("named")
    return run("harness.sh")
""",
    "plain.py": "import agent, indirect",
    "indirect.py": "",
    "lazy.py": "",
    "named.py": "",
    "harness.sh": "echo $1",
    "tools/__init__.py": "",
    "tools/search.py": "from . import ranking\nfrom .deep.er import find",
    "tools/ranking.py": "",
    "tools/deep/er.py": "from ..above import find",
    "tools/above.py": "",
    "spaces/inner.py": "",
}
UNUSED = ("other.py", "tools/other.py", "notes.txt")


@pytest.fixture
def project(tmp_path):
    for name, text in (FILES | dict.fromkeys(UNUSED, "")).items():
        (file := tmp_path / "project" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    return tmp_path / "project"


@pytest.mark.parametrize("path", ["agent.py:solve", "agent:solve"])
def test_each_file_that_the_agent_uses_counts_and_no_other(project, path, monkeypatch):
    monkeypatch.chdir(project)
    counted = []
    for name in (*FILES, *UNUSED):
        before = code_digest(path)
        (project / name).write_text((project / name).read_text() + "\nx = 1\n")
        counted += [name] * (code_digest(path) != before)
    assert counted == list(FILES)


def test_place_comments_and_layout_do_not_count_but_docstrings_and_the_name_do(project, tmp_path):
    before = code_digest(f"{project}/agent.py:solve")
    file = shutil.copytree(project, tmp_path / "elsewhere") / "agent.py"
    file.write_text("# Mine.\n" + FILES["agent.py"].replace('"named"', " 'named' "))
    assert code_digest(f"{file}:solve") == before != code_digest(f"{file}:other")
    file.write_text(FILES["agent.py"].replace("Solves", "Tries"))
    assert code_digest(f"{file}:solve") != before


@pytest.mark.parametrize("content", [b"#!/bin/sh\necho $1 (", b"\x7fELF\0\xff"])
def test_a_program_counts_by_its_bytes(tmp_path, content):
    (program := tmp_path / "agent").write_bytes(content)
    before = code_digest(str(program))
    program.write_bytes(content + b"1")
    assert code_digest(str(program)) != before
