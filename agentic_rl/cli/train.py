"""The training command, from a valid config to an exported model."""

import asyncio
import sys
from pathlib import Path

from agentic_rl.cli import wiring
from agentic_rl.cli.inputs import Inputs, open_inputs
from agentic_rl.cli.run_dir import check_continues, locked, save_config
from agentic_rl.cluster.launch import launch
from agentic_rl.cluster.private_ray import private_ray
from agentic_rl.config.schema import Config
from agentic_rl.config.unused import unused_key_warnings
from agentic_rl.core.errors import UserError
from agentic_rl.core.progress import Progress
from agentic_rl.loop.checkpoints import Checkpoints
from agentic_rl.loop.records import Records
from agentic_rl.report.progress import ConsoleProgress


def train(config: Config) -> None:
    run = config.run
    inputs = open_inputs(config)
    for message in unused_key_warnings(config, agent_is_plugin=inputs.agent_is_plugin):
        _warn(message)
    with locked(run.dir):
        state = Checkpoints(run.dir, run.keep_checkpoints).latest()
        check_continues(config, state, _warn)
        done = state.step if state else 0
        if done > run.steps:
            raise UserError(f"run.steps is {run.steps}, but {run.dir} is already at step {done}")
        save_config(config)
        print(_introduction(config, inputs, done), flush=True)
        with ConsoleProgress(run.steps, done) as progress, private_ray(inputs.device) as scratch:
            asyncio.run(_run(config, inputs, progress, scratch))
    print(_conclusion(config))


async def _run(config: Config, inputs: Inputs, progress: Progress, scratch: Path) -> None:
    cluster = await launch(wiring.cluster_plan(config, inputs), scratch)
    await wiring.training(config, inputs, cluster, progress).run(config.run.dir / "export")


def _warn(message: str) -> None:
    print(f"warning: {message}", file=sys.stderr)


def _introduction(config: Config, inputs: Inputs, done: int) -> str:
    run, rollout = config.run, config.rollout
    if done == run.steps:
        return f"{run.dir} has all its {done} steps. Raise run.steps or change run.dir to train."
    return (
        f"{f'Resuming after step {done}:' if done else 'Training'} {config.model.path} on "
        f"{inputs.device.kind}, {run.steps} steps of {rollout.tasks_per_step} tasks x "
        f"{rollout.group_size} episodes, in {run.dir}"
    )


def _conclusion(config: Config) -> str:
    rows = Records(config.run.dir).metrics()
    key, label = ("eval/reward", "Held-out") if config.data.eval else ("reward/mean", "Training")
    lines = [f"The trained model is in {config.run.dir / 'export'}"]
    if scores := [row[key] for row in rows if key in row]:
        lines.insert(0, f"{label} reward: {scores[0]:.3f} before, {scores[-1]:.3f} after")
    return "\n".join(lines)
