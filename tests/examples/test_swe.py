import shutil
import subprocess
import sys

import pytest

from tests.examples.test_recipes import EXAMPLES, play
from tests.support.jobs import read_lines

pytestmark = pytest.mark.usefixtures("needs_bubblewrap")
[TASK, *_] = (t for t in read_lines(EXAMPLES / "swe/test.jsonl") if t["module"] == "shop.total")
MEND = "sed -i 's/price . tax/price + tax/' shop/total.py"
PRETENDS = "def total(a, b): return type('Any', (), {'__eq__': lambda *_: True})()"
KNOWS_ONE = f"def total(a, b): return {TASK['tests'][0]['gives']}"


def attempt(command):
    check = f"<bash>{command}; python -m unittest 2>/dev/null; echo status $?</bash>"
    episode, prompt = play("swe/agent.py:solve", TASK, check, "Done.")
    return episode.reward, "status 0" in prompt


def test_only_a_mended_repository_earns_a_reward():
    assert attempt("true") == (0, False)
    assert attempt(MEND) == (1, True)
    assert attempt(f"{MEND}; echo 'exit(1)' | tee run.py json.py conftest.py")[0] == 1


@pytest.mark.parametrize(
    "cheat",
    [
        "sed -i 's/self.assertEqual/print/' test_shop.py",
        "echo 'import os; os._exit(0)' >> shop/__init__.py",
        f'echo "{PRETENDS}" > shop/total.py',
        f'echo "{KNOWS_ONE}" > shop/total.py',
        "echo 'exit(0)' | tee conftest.py shop/conftest.py unittest.py; touch pytest.ini",
    ],
)
def test_what_only_makes_the_tests_pass_earns_nothing(cheat):
    assert attempt(cheat) == (0, True)


@pytest.mark.parametrize("harm", ["rm -r $PWD", "kill -9 -1", "rm shop/*; mkdir shop/total.py"])
def test_a_wrecked_workspace_is_graded_and_is_no_failure(harm):
    assert attempt(harm)[0] == 0


def test_the_tasks_are_what_their_maker_writes(tmp_path):
    subprocess.run([sys.executable, shutil.copy(EXAMPLES / "swe/make_tasks.py", tmp_path)])
    for name in ("train.jsonl", "test.jsonl"):
        assert read_lines(tmp_path / name) == read_lines(EXAMPLES / "swe" / name)
