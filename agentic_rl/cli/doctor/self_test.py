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
from agentic_rl.config.load import load_job
from agentic_rl.config.schema import Config
from agentic_rl.core.errors import UserError
from agentic_rl.devices.device import Device
from agentic_rl.devices.packages import first_problem
from agentic_rl.devices.rendezvous import Rendezvous


@dataclass(frozen=True)
class _Scenario:
    title: str
    architecture: dict[str, Any]
    overrides: str


_ON_ONE = [
    _Scenario("Dense model on one device", tiny_job.DENSE, "cluster.devices=1"),
    _Scenario("Experts on one device", tiny_job.EXPERTS, "cluster.devices=1"),
]
_ON_TWO = [
    _Scenario(
        "Dense model, trainer and sampler apart",
        tiny_job.DENSE,
        "cluster.devices=2 cluster.placement=disaggregated",
    ),
    _Scenario(
        "Experts, split over two shared devices",
        tiny_job.EXPERTS,
        "cluster.devices=2 trainer.tensor_parallel=2 trainer.expert_parallel=2",
    ),
]


def self_test(device: Device, overrides: list[str]) -> None:
    scenarios = _ON_ONE if device.count() == 1 else _ON_TWO
    outcomes = [_passes(scenario, device, overrides) for scenario in scenarios]
    if not all(outcomes):
        raise UserError("the self-test failed; please put all of this output in a bug report")
    print("\nThe self-test passed.")


def _passes(scenario: _Scenario, device: Device, overrides: list[str]) -> bool:
    with tempfile.TemporaryDirectory(prefix="agentic_rl-") as folder:
        file = tiny_job.write_job(Path(folder), scenario.architecture)
        ours = [f"cluster.device={device.kind}", *scenario.overrides.split()]
        if scenario is _ON_TWO[-1] and not first_problem(device.vllm_packages):
            ours.append("rollout.tensor_parallel=2")
        config = with_backend_chosen(load_job(file, ours + overrides).config, device, warn)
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
    layout = fit_layout(config, inputs.architecture, wiring.site(config).supply())
    return wiring.cluster_plan(config, inputs, layout, config.agent.path)


async def _run_checks(plan: ClusterPlan, rendezvous: Rendezvous) -> bool:
    passed = True
    async with launch(plan, rendezvous) as cluster:
        async for result in Checks(cluster, plan).results():
            print(
                f"  {'ok' if result.passed else 'FAILED':<8}{result.check:<16}{result.measure}: "
                f"{result.value:.2g} (limit {result.limit:g})",
                flush=True,
            )
            passed &= result.passed
    return passed
