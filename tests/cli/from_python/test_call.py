"""The ways in which `agentic_rl.train` ends badly. The manual's test has it succeed."""

import signal
import site
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import agentic_rl
from agentic_rl.cli.from_python.call import _search_path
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
@pytest.mark.extended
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
