import json
import runpy
import signal
import site
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import MappingProxyType

import numpy as np
import psutil
import pytest

import agentic_rl
from agentic_rl.app.python_api import _search_path, as_overrides, as_source
from agentic_rl.app.starter.agent import solve
from agentic_rl.errors import UserError
from tests.support.jobs import write_job


def test_an_error_of_the_command_is_raised_in_any_thread(tmp_path):
    with ThreadPoolExecutor() as pool, pytest.raises(agentic_rl.UserError, match="nowhere"):
        pool.submit(agentic_rl.train, tmp_path / "nowhere.yaml").result()


def test_a_mappings_keys_are_checked(tmp_path):
    with pytest.raises(agentic_rl.UserError, match=r"trainer\.lrr"):
        agentic_rl.train({"run": {"dir": tmp_path}, "trainer": {"lrr": 1e-5}})


def test_a_mapping_must_name_its_run_or_a_sweep_would_resume_its_first():
    with pytest.raises(agentic_rl.UserError, match=r"run\.dir is needed"):
        agentic_rl.train({"trainer": {"lr": 1e-5}})


def test_only_the_callers_own_folders_go_before_the_installed_packages(monkeypatch, tmp_path):
    monkeypatch.setattr(site, "getsitepackages", lambda: ["/system/dist-packages"])
    installed = ["/system/dist-packages", site.getusersitepackages(), sysconfig.get_path("stdlib")]
    monkeypatch.setattr(sys, "path", [str(tmp_path), *installed])
    assert _search_path() == str(tmp_path)


@pytest.mark.slow
def test_a_script_that_would_train_on_import_is_told_of_the_guard(tiny, tmp_path):
    config = write_job(tmp_path, tiny(), "import agentic_rl\nagentic_rl.train('params.yaml')")
    with pytest.raises(agentic_rl.UserError, match="put that call under `if __name__"):
        agentic_rl.train(config)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_the_run_saves_and_stops_with_its_caller(tiny, tmp_path, number):
    config = write_job(tmp_path, tiny(), run={"steps": 1000, "save_every": 1000})
    caller = [sys.executable, "-c", f"import agentic_rl; agentic_rl.train({str(config)!r})"]
    with_signals = ["env", "--default-signal"]  # a shell's background job ignores SIGINT
    with subprocess.Popen([*with_signals, *caller], stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if line.startswith("step 1"))
        [run] = psutil.Process(process.pid).children()
        process.stdout.close()  # as a dead notebook's is
        process.send_signal(number)
    psutil.wait_procs([run], timeout=120)
    assert process.returncode == -number
    [checkpoint] = (tmp_path / "run/checkpoints").iterdir()
    assert 1 <= int(checkpoint.name.removeprefix("step_")) < 1000


def test_pythons_values_become_plain_ones():
    config = {"a": MappingProxyType({"b": (Path("数据"), np.int64(2), range(2))})}
    assert json.loads(as_source(config)) == {"a": {"b": ["数据", 2, [0, 1]]}}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (None, "should be a path or a mapping"),
        ({"agent": {"path": solve}}, "can also be `agent=`"),
        ({"run": {"steps": {1}}}, "is not a value that YAML can hold"),
    ],
)
def test_a_config_that_no_file_could_hold_is_refused(config, message):
    with pytest.raises(UserError, match=message):
        as_source(config)


@pytest.mark.parametrize("word", ["--help", "run.steps", {"run.steps": 2}])
def test_an_override_is_a_key_and_its_value(word):
    with pytest.raises(UserError, match="an override is one string"):
        as_overrides([word], None)


def test_an_agent_in_a_package_is_named_by_its_module():
    path = "agent.path=agentic_rl.app.starter.agent:solve"
    assert as_overrides(["run.steps=2"], solve) == ["run.steps=2", path]


def test_an_agent_that_workers_cannot_import_is_refused():
    with pytest.raises(UserError, match="top level of a file"):
        as_overrides([], lambda task, chat: 0)


def test_an_agent_in_a_notebook_is_told_where_to_go(tmp_path):
    (cell := tmp_path / "cell.py").write_text(
        "del __file__\ndef solve(): ...\nas_overrides([], solve)"
    )
    with pytest.raises(UserError, match="%%writefile"):
        runpy.run_path(str(cell), {"as_overrides": as_overrides})
