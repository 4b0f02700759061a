"""The training command, from a valid config to an exported model."""

import asyncio
import sys

from agentic_rl.cli import wiring
from agentic_rl.cli.inputs import Inputs, open_inputs
from agentic_rl.cli.layout import fit_layout
from agentic_rl.cli.run_dir import check_continues, locked, save_config
from agentic_rl.cli.samplers import with_backend_chosen
from agentic_rl.cluster.launch import ClusterPlan, launch
from agentic_rl.cluster.layout import Layout
from agentic_rl.config.schema import Config
from agentic_rl.config.unused import unused_key_warnings
from agentic_rl.core.errors import UserError
from agentic_rl.core.progress import Progress
from agentic_rl.devices.rendezvous import Rendezvous
from agentic_rl.loop.checkpoints import Checkpoints
from agentic_rl.loop.records import Records
from agentic_rl.report.progress import ConsoleProgress


def train(config: Config) -> None:
    run, site = config.run, wiring.site(config)
    supply = site.supply()
    config = with_backend_chosen(config, supply.device, _warn)
    inputs = open_inputs(config)
    layout = fit_layout(config, inputs.architecture, supply)
    for message in unused_key_warnings(config, agent_is_plugin=inputs.agent_is_plugin):
        _warn(message)
    with locked(run.dir):
        done = _claim(config)
        print(_introduction(config, layout, done), flush=True)
        plan = wiring.cluster_plan(config, inputs, layout, site.agent_path)
        with ConsoleProgress(run.steps, done) as progress, site.running(layout) as rendezvous:
            asyncio.run(_run(config, inputs, plan, rendezvous, progress))
    print(_conclusion(config))


def _claim(config: Config) -> int:
    """Make the directory this run's, and return the steps that it already holds."""
    run = config.run
    state = Checkpoints(run.dir, run.keep_checkpoints).latest()
    check_continues(config, state, _warn)
    done = state.step if state else 0
    if done > run.steps:
        raise UserError(f"run.steps is {run.steps}, but {run.dir} is already at step {done}")
    save_config(config)
    return done


async def _run(
    config: Config, inputs: Inputs, plan: ClusterPlan, rendezvous: Rendezvous, progress: Progress
) -> None:
    async with launch(plan, rendezvous) as cluster:
        training = wiring.training(config, inputs, plan.layout, cluster, progress)
        await training.run(config.run.dir / "export")


def _warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)


def _introduction(config: Config, layout: Layout, done: int) -> str:
    run, rollout = config.run, config.rollout
    if done == run.steps:
        return f"{run.dir} has all its {done} steps. Raise run.steps or change run.dir to train."
    return (
        f"{f'Resuming after step {done}:' if done else 'Training'} {config.model.path} on "
        f"{layout.device.kind}, {run.steps} steps of {rollout.tasks_per_step} tasks x "
        f"{rollout.group_size} episodes, in {run.dir}"
    )


def _conclusion(config: Config) -> str:
    rows = Records(config.run.dir).metrics()
    key, label = ("eval/reward", "Held-out") if config.data.eval else ("reward/mean", "Training")
    lines = [f"The trained model is in {config.run.dir / 'export'}"]
    if scores := [row[key] for row in rows if key in row]:
        lines.insert(0, f"{label} reward: {scores[0]:.3f} before, {scores[-1]:.3f} after")
    return "\n".join(lines)
