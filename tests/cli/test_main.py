import ast
import re
import shutil
import subprocess
import sys
from importlib.metadata import version

import pytest

from agentic_rl.cli.main import main
from tests.support.jobs import REPOSITORY, write_job


def modules_after(code):
    script = f"import sys\ntry: {code}\nfinally: print(*sys.modules)"
    return set(subprocess.run([sys.executable, "-c", script], capture_output=True).stdout.split())


def test_help_and_importing_the_package_load_nothing_heavy():
    loaded = modules_after("from agentic_rl.cli.main import main; main(['--help'])")
    assert b"--config-path" in loaded
    assert not loaded & {b"torch", b"ray", b"megatron", b"transformers", b"hydra", b"numpy"}


@pytest.mark.parametrize(
    "arguments", [[], ["--config", "a.yaml"], ["trian", "--config-path", "a.yaml"]]
)
def test_an_unknown_command_or_flag_exits_with_2(arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)


@pytest.fixture
def config(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("ray.init", lambda **_: pytest.fail("Ray was started"))
    monkeypatch.chdir(tmp_path)
    return write_job(tmp_path, shutil.copytree(tiny(), tmp_path / "model"))


def assert_refused(config, capsys, message, *overrides):
    assert main(["--config-path", str(config), *overrides]) == 1
    error = capsys.readouterr().err
    assert error.startswith("agentic_rl: error: ")
    assert message in error
    assert "Traceback" not in error


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("trainer.lrr=1", "did you mean trainer.lr?"),
        ("data.train=agent.py", "a task file must end in"),
        ("agent.path=agent.py:solv", "did you mean solve?"),
        ("model.path=.", "has no config.json"),
        ("rollout.max_context_tokens=9999", "the model allows 2048"),
        ("run.dir=agent.py", "run.dir: cannot write to"),
    ],
)
def test_a_bad_input_is_named_before_ray_starts(config, capsys, override, message):
    assert_refused(config, capsys, message, override)


@pytest.mark.parametrize(
    ("lost", "message"),
    [
        ("model.safetensors", "has no model.safetensors"),
        ("chat_template.jinja", "has no chat template"),
        ("tokenizer.json", "the tokenizer in"),
    ],
)
def test_an_incomplete_model_is_named_before_ray_starts(config, capsys, lost, message):
    (config.with_name("model") / lost).unlink()
    assert_refused(config, capsys, message)


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"agentic_rl {version('agentic_rl')}\n"


def test_no_message_cites_what_the_wheel_lacks():
    cited = []
    for file in (REPOSITORY / "agentic_rl").rglob("*.py"):
        tree = ast.parse(file.read_bytes())
        docstrings = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
        texts = (
            n for n in ast.walk(tree) if isinstance(n, ast.Constant) and id(n) not in docstrings
        )
        pattern = r"(?<![\w/<])(docs|script|configs|examples|tests)/\w|README\.md|CHANGELOG"
        cited += [text.value for text in texts if re.search(pattern, str(text.value))]
    assert not cited
