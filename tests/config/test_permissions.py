import os
import shutil
import subprocess

import pytest

from agentic_rl.config.load import load_job
from agentic_rl.config.permissions import make_strict
from agentic_rl.errors import UserError
from tests.support.jobs import write_job

STRICT = "security.strict_paths=true"


@pytest.fixture
def config(tiny, tmp_path):
    config = write_job(tmp_path, shutil.copytree(tiny(), tmp_path / "my model"))
    make_strict(tmp_path.rglob("*"))
    return config


@pytest.mark.parametrize("name", ["params.yaml", "agent.py", "test.jsonl", "my model/config.json"])
def test_a_wrong_mode_is_named_with_a_command_that_mends_it(config, name):
    (config.parent / name).chmod(0o644)
    assert load_job(config, []).warnings == []
    with pytest.raises(UserError, match=f"{name} has mode 644, not 640") as refusal:
        load_job(config, [STRICT])
    subprocess.run(str(refusal.value).partition("run: ")[2], shell=True, check=True)
    assert load_job(config, [STRICT]).config.security.strict_paths


def test_links_and_other_owners_are_refused(config, monkeypatch):
    (link := config.with_name("link.jsonl")).symlink_to("train.jsonl")
    with pytest.raises(UserError, match=r"data\.train: .*link\.jsonl is reached through a link"):
        load_job(config, [STRICT, f"data.train={link}"])
    config.with_name("my model").joinpath("link").symlink_to(link)
    with pytest.raises(UserError, match="model/link is a link"):
        load_job(config, [STRICT])
    monkeypatch.setattr(os, "getuid", lambda: 54321)
    with pytest.raises(UserError, match="chown -R 54321:"):
        load_job(config, [STRICT])


def test_by_default_only_code_that_anyone_can_change_draws_a_warning(config):
    for name in ("agent.py", "train.jsonl"):
        config.with_name(name).chmod(0o666)
    [warning] = load_job(config, []).warnings
    assert warning.endswith(f"chmod o-w {config.with_name('agent.py')}")
