import functools
import gc
import importlib.util
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")  # as in a trainer's process
os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"  # a Ray that starts itself is not kept on loopback
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process would compile the package anew
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(None, [str(Path(__file__).parent / "support/startup"), os.environ.get("PYTHONPATH")])
)

from hypothesis import settings

from agentic_rl.runtime.log import printed_by
from agentic_rl.tools import SandboxError, python_tool
from tests.support.doubles import install_ascend
from tests.support.tiny import save_model

gc.set_threshold(200_000)  # as support/startup does
settings.register_profile("repeatable", derandomize=True, deadline=None, database=None)
settings.load_profile("repeatable")


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not pyfuncitem.get_closest_marker("own_process") or "IN_OWN_PROCESS" in os.environ:
        return None
    scratch = pyfuncitem.config._tmp_path_factory.mktemp("own")
    command = [sys.executable, "-m", "pytest", "-q", f"--basetemp={scratch}", pyfuncitem.nodeid]
    subprocess.run(
        command,
        cwd=pyfuncitem.config.rootpath,
        env=os.environ | {"IN_OWN_PROCESS": "1"},
        check=True,
    )
    return True


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """In CI, a program or a package that is missing must not hide its tests."""
    report = yield
    is_excused = re.search("not part of the repository|the right to", str(report.longrepr))
    if report.skipped and "FAIL_ON_SKIP" in os.environ and not is_excused:
        report.outcome, report.longrepr = "failed", f"CI skips no test: {report.longrepr[-1]}"
    return report


pytest_make_collect_report = pytest_runtest_makereport


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny model, by family and seed. Shared: do not change it."""

    @functools.cache
    def folder(family="llama", seed=0):
        return save_model(tmp_path_factory.mktemp(family), family, seed)

    return folder


@pytest.fixture
def model_copy(tiny, tmp_path):
    """The folder of a tiny Llama with a tied head, which the test may change."""
    return shutil.copytree(tiny(), tmp_path / "model")


@pytest.fixture(scope="session")
def gsm8k():
    beside_checkout = Path(__file__).parents[2] / "shared/data/gsm8k"
    folder = Path(os.environ.get("GSM8K_DIR", beside_checkout))
    if not folder.is_dir():
        pytest.skip("GSM8K is not part of the repository; set GSM8K_DIR to a folder that has it")
    return folder


@pytest.fixture(scope="session")
def needs_vllm():
    if not importlib.util.find_spec("vllm"):
        pytest.skip("vLLM is absent; script/test.sh installs it")


@pytest.fixture
def vllm_on_cpu(needs_vllm):
    """vLLM chooses its platform once, when it is first imported."""
    from agentic_rl.devices.selection import DEVICES
    from agentic_rl.samplers.vllm.backend import engine_environment

    with mock.patch.dict(os.environ, engine_environment(DEVICES["cpu"])):
        yield


@pytest.fixture(scope="session")
def needs_sglang():
    from agentic_rl.samplers.sglang.interpreter import find_python

    if not find_python(None).exists():
        pytest.skip("SGLang is absent; `script/install.sh sglang` installs it")


@pytest.fixture(scope="session")
def needs_bubblewrap():
    try:
        python_tool()
    except SandboxError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="session")
def ascend(tmp_path_factory):
    """Variables under which a new process has two simulated NPUs."""
    if not shutil.which("c++"):
        pytest.skip("the simulated NPU needs a C++ compiler")
    return install_ascend(tmp_path_factory.mktemp("ascend"))


@pytest.fixture(scope="session")
def mindspeed_files():
    folder = Path(__file__).parents[2] / "shared/data/agentsdk"
    if not folder.is_dir():
        pytest.skip("the files that MindSpeed's tools wrote are not part of the repository")
    return folder


@pytest.fixture
def cli(monkeypatch, capsys):
    """The command, with its trainer and sampler in this process."""
    from tests.support.without_ray import command_without_ray

    return command_without_ray(monkeypatch, capsys)


@pytest.fixture
def no_backoff(monkeypatch):
    monkeypatch.setattr("agentic_rl.services.http.FIRST_DELAY_S", 0.0001)


@pytest.fixture
def no_variables():
    with mock.patch.dict(os.environ, clear=True):
        yield


@pytest.fixture
def warnings():
    """The warnings that are logged during the test."""
    found = []
    with printed_by(lambda line: found.append(line.removeprefix("warning: "))):
        yield found
