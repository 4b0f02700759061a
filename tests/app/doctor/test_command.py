from importlib.metadata import requires

import pytest
from packaging.requirements import Requirement

from agentic_rl.app.doctor.command import TESTED
from agentic_rl.cli.main import main
from agentic_rl.devices.selection import DEVICES
from tests.support.jobs import REPOSITORY, run_command, write_job


def test_the_tested_versions_are_the_pinned_ones():
    pins = [line.split(";")[0] for line in (REPOSITORY / "constraints.txt").read_text().split("\n")]
    assert {f"{name}=={version}" for name, version in TESTED.items()} <= set(pins)


@pytest.mark.parametrize("device", DEVICES.values())
def test_our_ranges_admit_what_each_device_expects(device):
    expected = {
        p.name.replace("_", "-"): p.expected for p in device.packages + device.vllm_packages
    }
    for needed in map(Requirement, requires("agentic_rl")):
        if needed.name in expected and (not needed.marker or device.kind == "npu"):
            assert expected[needed.name] in needed.specifier, needed


def test_a_sound_installation(capsys):
    assert main(["doctor", "--device", "cpu"]) == 0
    assert "Ready to train on cpu" in capsys.readouterr().out


def test_it_says_what_an_npu_lacks(capsys):
    assert main(["doctor", "--device", "npu"]) == 1
    output = capsys.readouterr().out
    assert "problem: torch_npu>=2.10 is needed, and it is absent; vllm-ascend 0.23.0's" in output
    assert "problem: torch sees no NPU" in output


def test_training_refuses_the_placeholder_mindspeed(tiny, tmp_path, monkeypatch, capsys):
    versions = {package.name: package.expected for package in DEVICES["npu"].packages}
    versions["mindspeed"] = "0.0.1"
    monkeypatch.setattr("agentic_rl.devices.packages.installed_version", versions.get)
    monkeypatch.setattr("agentic_rl.devices.npu.device.Npu.count", lambda _: 1)
    assert main(["--config-path", str(write_job(tmp_path, tiny())), "cluster.device=auto"]) == 1
    assert "mindspeed==0.16.* is needed, and 0.0.1 is installed" in capsys.readouterr().err


def test_a_torch_npu_that_cannot_load_is_explained(tmp_path):
    (tmp_path / "torch_npu.py").write_text("raise ImportError('libhccl.so: cannot open')")
    (info := tmp_path / "torch_npu-2.10.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: torch_npu\nVersion: 2.10.0\n")
    (info / "entry_points.txt").write_text("[torch.backends]\ntorch_npu = torch_npu:_autoload\n")
    [line] = run_command("doctor", status=1, PYTHONPATH=str(tmp_path)).stderr.splitlines()
    assert "libhccl.so" in line
    assert "set_env.sh" in line
