import shutil
import subprocess
import sys

import pytest

from tests.support.jobs import REPOSITORY


@pytest.mark.slow
def test_only_the_planted_mistakes_fail_against_the_real_wheels(tmp_path, needs_vllm):
    devices = shutil.copytree(REPOSITORY / "agentic_rl/devices", tmp_path / "devices")
    for file, right, wrong in [
        ("npu/kernels.py", "scale_value=", "scale="),
        ("npu/device.py", "rank, size, options)", "rank, options)"),
        ("accelerator.py", "ipc_collect", "collect_ipc"),
    ]:
        (devices / file).write_text((devices / file).read_text().replace(right, wrong))

    script = [sys.executable, REPOSITORY / "script/check_ascend.py", "--devices", devices]
    result = subprocess.run(script, capture_output=True, text=True)

    failures = [line for line in result.stdout.splitlines() if line.startswith("FAILED")]
    assert result.returncode == 1
    assert len(failures) == 3, result.stdout + result.stderr
    for failure, word in zip(failures, ["collect_ipc", "ProcessGroupHCCL", "'scale'"], strict=True):
        assert word in failure
