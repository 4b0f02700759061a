"""Real Megatron ranks feeding real vLLM servers, through the command."""

import signal
import subprocess
from itertools import islice
from unittest.mock import AsyncMock

import psutil
import pytest

from agentic_rl.cli.main import main
from agentic_rl.cluster.actor import WorkerGroup
from agentic_rl.cluster.sampler import SamplerActor
from agentic_rl.cluster.weight_sync import WeightSync
from tests.support import residency
from tests.support.jobs import AGENT, REPOSITORY, command, read_lines, write_job

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("needs_vllm")]

# Prompts of several cache blocks, the same at every step.
SHARED_PROMPT = AGENT.replace('task["question"]', '"0123456789" * 5 + task["question"]')
STEPS = 4  # so three of them sample with weights that have been synced


def write_vllm_job(folder, model, rollout, cluster=(), **sections):
    rollout = {"backend": "vllm"} | rollout
    cluster = {"sync_bucket_mib": 0.01} | dict(cluster)
    sections |= {"rollout": rollout, "cluster": cluster, "run": {"steps": STEPS}}
    return write_job(folder, model, SHARED_PROMPT, data={"eval": None}, **sections)


def assert_the_sampler_followed(steps):
    assert len(steps) == STEPS
    for step in steps:
        assert step["logprob_gap/max"] < 1e-3 < step["policy/grad_norm"]


def __ray_call__(actor, function):
    """Stands for Ray's method, which runs the function on the actor."""


def watch_residency(monkeypatch):
    """After each call that the driver makes: the trainer's bytes, and the caches'."""
    call_each, teams, seen = WorkerGroup.call_each, {}, []

    async def call_and_look(group, method, arguments):
        answers = await call_each(group, method, arguments := list(arguments))
        teams.update({actor.name: group for actor in group.actors})
        if {"trainer", "sampler"} <= teams.keys() and method.__name__ != "close":
            look = (__ray_call__, residency.tensor_bytes)
            held = [await rank.call(*look) for rank in teams["trainer"].actors]
            [server] = teams["sampler"].actors
            cached = await server.call(residency.LookingSampler.cache_bytes)
            seen.append((sum(held), sum(cached)))
        return answers

    monkeypatch.setattr("agentic_rl.cluster.launch.SamplerActor", residency.LookingSampler)
    monkeypatch.setattr(WorkerGroup, "call_each", call_and_look)
    monkeypatch.setenv("VLLM_ALLOW_INSECURE_SERIALIZATION", "1")  # to send a function
    monkeypatch.setenv("PYTHONPATH", str(REPOSITORY), prepend=":")
    return seen


@pytest.mark.own_process
def test_pipeline_into_tensor_parallel_with_state_and_cache_never_resident_together(
    tiny, tmp_path, monkeypatch, capsys
):
    config = write_vllm_job(
        tmp_path,
        tiny("qwen3"),
        rollout={"tensor_parallel": 2},
        cluster={"sync_bucket_mib": 0.05},
        trainer={"pipeline_parallel": 2, "offload": True},
        algorithm={"name": "ppo", "kl_coef": 0.01},
        critic={"updates_per_batch": 1, "epochs_per_batch": 1},
    )
    seen = watch_residency(monkeypatch)

    assert main(["--config-path", str(config)]) == 0

    assert_the_sampler_followed(read_lines(tmp_path / "run/metrics.jsonl"))
    assert capsys.readouterr().err == ""
    model_bytes = (tiny("qwen3") / "model.safetensors").stat().st_size
    while_cached = [held for held, cached in seen if cached]
    assert len(while_cached) > STEPS
    assert max(while_cached) < model_bytes / 20
    assert max(held for held, _ in seen) > 9 * model_bytes  # three roles, two with Adam


def test_experts_are_broadcast_to_a_server_that_is_replaced_and_dies_with_the_driver(
    tiny, tmp_path
):
    cluster = {"placement": "disaggregated", "max_staleness": 1}
    rollout = trainer = {"expert_parallel": 2}
    config = write_vllm_job(tmp_path, tiny("qwen3-moe"), rollout, cluster, trainer=trainer)
    endless = command(config, "run.steps=999")
    with psutil.Popen(
        endless, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as driver:
        next(line for line in driver.stdout if line.startswith("step 1/"))
        next(p for p in driver.children(recursive=True) if "VLLM::Engine" in p.name()).kill()
        next(line for line in driver.stdout if "the samplers are replaced" in line)
        next(islice((line for line in driver.stdout if line.startswith("step ")), STEPS - 1, None))
        children = driver.children(recursive=True)
        listening = [c for p in children for c in p.net_connections() if c.status == "LISTEN"]
        engines = [child for child in children if child.name().startswith("VLLM")]
        driver.send_signal(signal.SIGKILL)

    assert_the_sampler_followed(read_lines(tmp_path / "run/metrics.jsonl")[-STEPS:])
    assert {c.laddr.ip.removeprefix("::ffff:") for c in listening} <= {"127.0.0.1", "::1"}
    _, alive = psutil.wait_procs(engines, timeout=60)
    assert len(engines) == 3
    assert [p for p in alive if p.status() != psutil.STATUS_ZOMBIE] == []


@pytest.mark.own_process
def test_a_skipped_sync_stops_the_run(tiny, tmp_path, monkeypatch, capsys):
    async def only_claim_the_version(sync, version):
        await sync.samplers.call(SamplerActor.wake)
        await sync.samplers.call(SamplerActor.pause)
        await sync.samplers.call(SamplerActor.finish_update, version)

    monkeypatch.setattr(WeightSync, "run", only_claim_the_version)
    config = write_vllm_job(tmp_path, tiny(), {"sleep_level": 1})
    assert main(["--config-path", str(config)]) == 1
    assert "in step 2, sampler and trainer log-probs differ" in capsys.readouterr().err


@pytest.mark.own_process
def test_a_skipped_cache_reset_stops_the_run(tiny, tmp_path, monkeypatch, capsys):
    """Only apart is there one to skip, as a sleep clears the cache by itself."""
    connect = WeightSync.connect

    def only_claim_resets(actor):
        actor._sampler._engine.reset_prefix_cache = AsyncMock(return_value=True)

    async def connect_and_break(sync):
        await connect(sync)
        await sync.samplers.call(__ray_call__, only_claim_resets)

    monkeypatch.setattr(WeightSync, "connect", connect_and_break)
    cluster = {"placement": "disaggregated", "max_staleness": 1}
    assert main(["--config-path", str(write_vllm_job(tmp_path, tiny(), {}, cluster))]) == 1
    assert "sampler and trainer log-probs differ" in capsys.readouterr().err
