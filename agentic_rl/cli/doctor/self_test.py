"""Running the parity checks on each way of placing a model that this machine allows."""

import asyncio
import tempfile
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich.text import Text

from agentic_rl.cli import wiring
from agentic_rl.cli.doctor import tiny_job
from agentic_rl.cli.doctor.checks import Checks
from agentic_rl.cli.inputs import open_inputs
from agentic_rl.cli.layout import fit_layout
from agentic_rl.cli.messages import warn
from agentic_rl.cli.samplers import with_backend_chosen
from agentic_rl.cluster.launch import ClusterPlan, launch
from agentic_rl.cluster.reaper import reaping
from agentic_rl.config.load import load_job
from agentic_rl.config.schema import Config
from agentic_rl.core.errors import UserError
from agentic_rl.core.restarts import Restarts
from agentic_rl.devices.device import Device
from agentic_rl.devices.rendezvous import Rendezvous


@dataclass(frozen=True)
class _Scenario:
    title: str
    architecture: dict[str, Any]
    overrides: str = ""
    splits_sampler: bool = False  # if it is vLLM


_ON_ONE = [
    _Scenario("A dense model", tiny_job.QWEN2, "trainer.recompute=true"),
    _Scenario("Experts", tiny_job.EXPERTS),
]
_ON_TWO = [
    _Scenario("Trainer and sampler apart", tiny_job.QWEN3, "cluster.placement=disaggregated"),
    _Scenario("Data parallel, with two samplers", tiny_job.QWEN2, "rollout.replicas=2"),
    _Scenario("Context parallel", tiny_job.QWEN3, "trainer.context_parallel=2"),
    _Scenario("A pipeline", tiny_job.QWEN3, "trainer.pipeline_parallel=2 trainer.recompute=true"),
    _Scenario(
        "Tensor and expert parallel",
        tiny_job.EXPERTS,
        "trainer.tensor_parallel=2 trainer.expert_parallel=2",
        splits_sampler=True,
    ),
]


@reaping()
def self_test(device: Device, overrides: list[str]) -> None:
    scenarios = _ON_ONE if device.count() == 1 else _ON_TWO
    outcomes = [_passes(scenario, device, overrides) for scenario in scenarios]
    if not all(outcomes):
        raise UserError("the self-test failed; please put all of this output in a bug report")
    print("\nThe self-test passed.")


def _passes(scenario: _Scenario, device: Device, overrides: list[str]) -> bool:
    with tempfile.TemporaryDirectory(prefix="agentic_rl-") as folder:
        file = tiny_job.write_job(Path(folder), scenario.architecture)
        ours = [f"cluster.device={device.kind}", f"cluster.devices={min(2, device.count() or 2)}"]
        config = load_job(file, [*ours, *scenario.overrides.split(), *overrides]).config
        config = with_backend_chosen(config, device, warn)
        if scenario.splits_sampler and config.rollout.backend == "vllm":
            config = config.with_values({"rollout.tensor_parallel": 2})
        plan = _plan(config)
        dtype = str(plan.trainer.compute.dtype).removeprefix("torch.")
        print(f"\n{scenario.title}: {config.rollout.backend} sampler, {dtype}", flush=True)
        try:
            with wiring.site(config).running(plan.layout) as rendezvous:
                return asyncio.run(_run_checks(plan, rendezvous))
        except Exception:  # it is the finding, and the next scenario may still tell more
            print(Text.from_ansi(traceback.format_exc()).plain, flush=True)  # Ray colours its own
            return False


def _plan(config: Config) -> ClusterPlan:
    if config.cluster.address:
        raise UserError("cluster.address: the self-test runs on one machine; run it on each node")
    inputs = open_inputs(config, warn)
    layout = fit_layout(config, inputs.model.architecture, wiring.site(config).supply())
    return wiring.cluster_plan(config, inputs, layout, config.agent.path, teachers={})


async def _run_checks(plan: ClusterPlan, rendezvous: Rendezvous) -> bool:
    passed = True
    async with launch(plan, rendezvous, Restarts(0, warn)) as cluster:
        async for result in Checks(cluster, plan).results():
            print(
                f"  {'ok' if result.passed else 'FAILED':<8}{result.check:<16}{result.measure}: "
                f"{result.value:.2g} (limit {result.limit:g})",
                flush=True,
            )
            passed &= result.passed
    return passed
