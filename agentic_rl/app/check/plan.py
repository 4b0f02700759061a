"""The plan of a run, in words."""

from agentic_rl.app.inputs import Inputs
from agentic_rl.cluster.layout import Layout
from agentic_rl.config.schema import Config
from agentic_rl.core.parallelism import Parallelism


def describe_plan(config: Config, inputs: Inputs, layout: Layout, done: int) -> str:
    rollout, steps = config.rollout, config.run.steps
    passes = steps * rollout.tasks_per_step / len(inputs.train_tasks)
    rows = {
        "model": f"{config.model.path}, with a context of {inputs.model.context_tokens} tokens",
        "tasks": f"{len(inputs.train_tasks):,} to train on, {len(inputs.eval_tasks):,} held out",
        "run": f"{steps} steps, {passes:.3g} pass(es) over the tasks, in {config.run.dir}"
        + (f"; it resumes after step {done}" if done else ""),
        **_steps(config),
    }
    return f"{_table(rows)}\n{describe_layout(config, layout)}"


def describe_layout(config: Config, layout: Layout) -> str:
    rows = {
        "placement": f"{config.cluster.placement}, on {layout.devices} x {layout.device.kind}",
        "trainer": describe_split(layout.trainer),
        "samplers": f"{layout.replicas} x {config.rollout.backend}, tensor {layout.replica_size}",
    }
    return _table(rows)


def describe_split(split: Parallelism) -> str:
    context = f" x context {split.context}" if split.context > 1 else ""
    sizes = f"tensor {split.tensor}{context} x pipeline {split.pipeline} x data {split.data}"
    return sizes + (f", with experts over {split.expert}" if split.expert > 1 else "")


def describe_library_plan(config: Config, tasks: int, done: int) -> str:
    rollout, steps = config.rollout, config.run.steps
    groups = (steps - done) * rollout.tasks_per_step
    episodes, passes = groups * rollout.group_size, steps * rollout.tasks_per_step / tasks
    return (
        f"{steps} steps, {passes:.3g} pass(es) over {tasks:,} tasks, "
        f"in {config.run.dir}. Still to run: {episodes:,} episodes, and at most "
        f"{episodes + groups + steps - done:,} reviews, beside evaluations and retries."
    )


def _steps(config: Config) -> dict[str, str]:
    if not config.stage_schedule:
        return {"step": _step(config)}
    stages = enumerate(zip(config.stage_schedule.steps, config.stage_configs(), strict=True))
    return {
        f"stage {number}": f"{steps} step(s) of {_step(own)}" for number, (steps, own) in stages
    }


def _step(config: Config) -> str:
    tasks, episodes = config.rollout.tasks_per_step, config.episodes_per_step
    updates = f"{config.algorithm.updates} {config.algorithm.name} update(s)"
    return f"{tasks} tasks x {episodes // tasks} = {episodes} episodes, then {updates}"


def _table(rows: dict[str, str]) -> str:
    return "\n".join(f"{name:<11}{text}" for name, text in rows.items())
