"""The plan of a run, in words."""

from collections.abc import Callable

from agentic_rl.cli.check.memory import Phase, Workload
from agentic_rl.cli.inputs import Inputs
from agentic_rl.cluster.layout import Layout
from agentic_rl.config.schema import Config


def describe_plan(config: Config, inputs: Inputs, layout: Layout, done: int) -> str:
    rollout, steps = config.rollout, config.run.steps
    passes = steps * rollout.tasks_per_step / len(inputs.train_tasks)
    rows = {
        "model": f"{config.model.path}, with a context of {inputs.model.context_tokens} tokens",
        "tasks": f"{len(inputs.train_tasks):,} to train on, {len(inputs.eval_tasks):,} held out",
        "run": f"{steps} steps, {passes:.3g} pass(es) over the tasks, in {config.run.dir}"
        + (f"; it resumes after step {done}" if done else ""),
        **_steps(config),
        "placement": f"{config.cluster.placement}, on {layout.devices} x {layout.device.kind}",
        "trainer": _trainer(layout),
        "samplers": f"{layout.replicas} x {rollout.backend}, tensor {layout.replica_size}",
    }
    return "\n".join(f"{name:<11}{text}" for name, text in rows.items())


def describe_library_plan(config: Config, tasks: int, done: int) -> str:
    rollout, steps = config.rollout, config.run.steps
    groups = (steps - done) * rollout.tasks_per_step
    episodes, passes = groups * rollout.group_size, steps * rollout.tasks_per_step / tasks
    return (
        f"{steps} steps, {passes:.3g} pass(es) over {tasks:,} tasks, "
        f"in {config.run.dir}. Still to run: {episodes:,} episodes, and at most "
        f"{episodes + groups + steps - done:,} reviews, beside evaluations and retries."
    )


def describe_memory(
    phases: list[Phase],
    layout: Layout,
    work: Workload,
    device_bytes: int,
    warn: Callable[[str], None],
) -> str:
    title = f"GiB of the fullest device, if episodes have {work.row} tokens (an estimate)"
    where = "device" if layout.device.is_accelerator else "machine"
    lines = [f"\n{title}", f"{'':<11}{'trainer':>9}{'sampler':>9}{where:>9}"]
    for phase in phases:
        sizes = (phase.trainer, phase.sampler, total := _total(phase, layout))
        lines.append(f"{phase.name:<11}" + "".join(f"{size / 2**30:>9.1f}" for size in sizes))
        if total > device_bytes:
            warn(
                f"{phase.name} may need {total / 2**30:.0f} GiB, and the {where} has "
                f"{device_bytes / 2**30:.0f}; see docs/scaling.md"
            )
    return "\n".join(lines) + "\n"


def _steps(config: Config) -> dict[str, str]:
    if not config.rota:
        return {"step": _step(config)}
    stages = enumerate(zip(config.rota.steps, config.stage_configs(), strict=True))
    return {
        f"stage {number}": f"{steps} step(s) of {_step(own)}" for number, (steps, own) in stages
    }


def _step(config: Config) -> str:
    tasks, episodes, keys = (
        config.rollout.tasks_per_step,
        config.episodes_per_step,
        config.algorithm,
    )
    return (
        f"{tasks} tasks x {episodes // tasks} = {episodes} episodes, then "
        f"{keys.updates_per_batch * keys.epochs_per_batch} {keys.name} update(s)"
    )


def _total(phase: Phase, layout: Layout) -> float:
    if not layout.device.is_accelerator:  # whose devices share one memory
        return layout.trainer.ranks * phase.trainer + len(layout.sampler_devices) * phase.sampler
    return (max if layout.disaggregated else sum)([phase.trainer, phase.sampler])


def _trainer(layout: Layout) -> str:
    split = layout.trainer
    sizes = f"tensor {split.tensor} x pipeline {split.pipeline} x data {split.data}"
    return sizes + (f", with experts over {split.expert}" if split.expert > 1 else "")
