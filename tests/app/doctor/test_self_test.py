import pytest

from agentic_rl.app.doctor import self_test
from agentic_rl.app.doctor.scenarios import SCENARIOS
from agentic_rl.cli.main import main
from agentic_rl.cluster.trainer import RemoteModel
from agentic_rl.cluster.weight_sync import WeightSync
from tests.support.jobs import run_command

pytestmark = pytest.mark.slow


def verdicts(output):
    return [line.split()[:2] for line in output.splitlines() if line.startswith(("  ok", "  FAIL"))]


def test_it_passes_on_npus_whose_driver_cannot_share_memory(ascend):
    words = ["--self-test", "rollout.backend=embedded"]
    result = run_command("doctor", *words, NPU_DOUBLE_OLD_DRIVER="1", **ascend)
    assert "npu: 2 x Ascend double" in result.stdout
    assert [verdict for verdict, _ in verdicts(result.stdout)] == ["ok"] * 4 * len(SCENARIOS)
    assert "Accessing `" not in result.stderr  # which only the real MindSpeed could cause
    assert "weights go through the host's memory" in result.stderr


@pytest.mark.own_process
def test_it_names_each_fault(monkeypatch, capsys):
    forward_backward = RemoteModel.forward_backward

    async def lose_a_row(model, batch, loss):
        return await forward_backward(model, batch.select(range(1, len(batch.rows))), loss)

    async def do_nothing(*_):
        pass

    monkeypatch.setattr(self_test, "SCENARIOS", SCENARIOS[2:3])
    monkeypatch.setattr(RemoteModel, "forward_backward", lose_a_row)
    monkeypatch.setattr(RemoteModel, "load", do_nothing)
    monkeypatch.setattr(WeightSync, "run", do_nothing)
    words = ["--device", "cpu", "--self-test", "cluster.devices=1", "rollout.sleep_level=1"]

    assert main(["doctor", *words]) == 1

    failures = [["FAILED", check] for check in ("gradients", "weight", "resume")]
    assert verdicts(capsys.readouterr().out) == [["ok", "sleep"], *failures]
