"""Real Megatron ranks feeding real SGLang, through the command."""

import signal
import subprocess
from itertools import islice

import psutil
import pytest

from agentic_rl.cli.main import main
from agentic_rl.cluster.sampler import SamplerActor
from agentic_rl.cluster.weight_sync import WeightSync
from tests.cluster.test_weight_sync_in_runs import (
    STEPS,
    assert_the_sampler_followed,
    write_vllm_job,
)
from tests.support.jobs import command, read_lines
from tests.support.tiny import YARN_ROPE, save_model

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("needs_sglang")]


def test_experts_are_broadcast_to_two_ranks_that_stay_on_loopback_and_die_with_the_driver(
    tiny, tmp_path, monkeypatch
):
    monkeypatch.setenv("NETWORK_LOG", str(network_log := tmp_path / "network"))
    rollout = {"backend": "sglang", "tensor_parallel": 2}
    cluster = {"placement": "disaggregated", "max_staleness": 1}
    config = write_vllm_job(tmp_path, tiny("qwen3-moe"), rollout, cluster)
    with psutil.Popen(
        command(config, "run.steps=999"), stdout=subprocess.PIPE, text=True
    ) as driver:
        try:
            next(islice((line for line in driver.stdout if line.startswith("step ")), STEPS, None))
            children = driver.children(recursive=True)
            listening = [c for p in children for c in p.net_connections() if c.status == "LISTEN"]
            ranks = [child for child in children if child.name().startswith("sglang::")]
            engine = [ranks[0].parent(), *ranks]
        finally:
            driver.send_signal(signal.SIGKILL)

    assert_the_sampler_followed(read_lines(tmp_path / "run/metrics.jsonl")[:STEPS])
    assert {c.laddr.ip.removeprefix("::ffff:") for c in listening} <= {"127.0.0.1", "::1"}
    assert "outside" not in network_log.read_text()
    _, alive = psutil.wait_procs(engine, timeout=60)
    assert len(ranks) == 2
    assert [p for p in alive if p.status() != psutil.STATUS_ZOMBIE] == []


@pytest.mark.own_process
def test_colocated_it_follows_three_updates_and_a_skipped_sync_stops_the_run(
    tmp_path, monkeypatch, capfd
):
    run = WeightSync.run

    async def at_last_only_claim_the_version(sync, version):
        if version < STEPS:
            return await run(sync, version)
        await sync.samplers.call(SamplerActor.wake)
        await sync.samplers.call(SamplerActor.pause)
        return await sync.samplers.call(SamplerActor.finish_update, version)

    monkeypatch.setattr(WeightSync, "run", at_last_only_claim_the_version)
    # SGLang would scale this model's attention by other keys than transformers does.
    rope = YARN_ROPE | {"attention_factor": 1.4, "mscale": 0.7, "mscale_all_dim": 1.0}
    model = save_model(tmp_path / "model", "qwen3", rope_parameters=rope)
    config = write_vllm_job(tmp_path, model, {"backend": "sglang", "sleep_level": 1})
    assert main(["--config-path", str(config), f"run.steps={STEPS + 1}"]) == 1
    errors = capfd.readouterr().err
    assert f"in step {STEPS + 1}, sampler and trainer log-probs differ" in errors
    assert "SamplerActor" not in errors  # as Ray marks whatever the engine prints
    assert_the_sampler_followed(read_lines(tmp_path / "run/metrics.jsonl")[:STEPS])
