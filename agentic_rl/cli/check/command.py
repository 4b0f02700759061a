"""The command."""

import asyncio

from agentic_rl.cli.adapting import adapted
from agentic_rl.cli.check.memory import Workload, estimate
from agentic_rl.cli.check.plan import describe_library_plan, describe_memory, describe_plan
from agentic_rl.cli.check.template import check_template
from agentic_rl.cli.check.trials import Trials
from agentic_rl.cli.feed_checks import check_feed
from agentic_rl.cli.inputs import Inputs, open_agent, open_inputs, open_model
from agentic_rl.cli.layout import fit_layout
from agentic_rl.cli.messages import warn
from agentic_rl.cli.remote import api_settings
from agentic_rl.cli.run_dir import check_writable, steps_done
from agentic_rl.cli.samplers import with_backend_chosen
from agentic_rl.cli.stages import Stage, open_curriculum
from agentic_rl.cli.training_free import LibraryInputs
from agentic_rl.cluster.layout import Supply
from agentic_rl.cluster.reaper import reaping
from agentic_rl.config.load import Job
from agentic_rl.config.schema import Config
from agentic_rl.config.unused import warn_of_unused_keys
from agentic_rl.core.episode import Episode
from agentic_rl.core.errors import UserError
from agentic_rl.devices.selection import DEVICES, local_device
from agentic_rl.report.trackers.tracking import check_installed
from agentic_rl.weights.architecture import read_architecture

_ASSUMED_DEVICES, _ASSUMED_BYTES = 8, 64 * 2**30


@reaping()
def check(job: Job) -> None:
    check_installed(job.config.trackers.use)
    tried, rows = _check_library_job(job.config) if job.config.is_training_free else _check(job)
    print(f"The config and the data are sound. The agent ran on {tried} of {rows:,} rows.")


def _check_library_job(config: Config) -> tuple[int, int]:
    """It calls no API; `doctor --model` does."""
    inputs = LibraryInputs.open(config)
    done = steps_done(config, warn, len(inputs.tasks))
    check_writable(config.run.dir)
    model = None
    if config.rollout.backend == "remote":
        api_settings(config.model, config.api)
    else:
        model = open_model(config, is_plugin=False, downloads_weights=False)
    if isinstance(open_agent(config), type):
        raise UserError("a plugin works in tokens, so it can use no library")
    episodes = asyncio.run(Trials(config, model).run(inputs.tasks, inputs.eval_tasks, warn))
    print(describe_library_plan(config, len(inputs.tasks), done))
    return len(episodes), len(inputs.tasks) + len(inputs.eval_tasks)


def _check(job: Job) -> tuple[int, int]:
    """Returns the rows that the agent ran on, and all."""
    check_feed(job.config)
    supply, device_bytes, is_here = _supply(job.config)
    config = with_backend_chosen(adapted(job, supply), supply.device, warn, is_here=is_here)
    inputs = open_inputs(config, warn, downloads_weights=False)
    layout = fit_layout(config, inputs.model.architecture, supply)
    warn_of_unused_keys(config, warn, agent_is_plugin=inputs.agent_is_plugin)
    done = steps_done(config, warn, len(inputs.train_tasks))
    check_writable(config.run.dir)
    curriculum = open_curriculum(config, inputs, layout, warn, downloads_weights=False)
    episodes = asyncio.run(_try_stages(curriculum.stages, inputs))
    print(describe_plan(config, inputs, layout, done))
    if config.trainer.backend == "megatron":
        model, teachers = inputs.model, list(map(read_architecture, curriculum.teachers.values()))
        workload = Workload.of(episodes, config, model.context_tokens)
        phases = estimate(config, model.architecture, layout, workload, device_bytes, teachers)
        print(describe_memory(phases, layout, workload, device_bytes, warn))
    else:
        print("Memory is estimated only for the Megatron trainer.")
    return len(episodes), sum(len(s.tasks) for s in curriculum.stages) + len(inputs.eval_tasks)


async def _try_stages(stages: list[Stage], inputs: Inputs) -> list[Episode]:
    episodes = []
    for stage in stages:
        trials, held_out = Trials(stage.config, inputs.model), inputs.eval_tasks
        if not inputs.agent_is_plugin and stage is stages[0]:
            check_template(trials.codec, warn)
        episodes += await trials.run(stage.tasks, held_out if stage is stages[0] else [], warn)
    return episodes


def _supply(config: Config) -> tuple[Supply, int, bool]:
    """This machine's devices, or else those that the config implies; and the memory of one."""
    cluster = config.cluster
    device = DEVICES.get(cluster.device) or local_device("auto")
    count = device.count()
    if count is None:
        return Supply(device, None), device.memory_bytes(), True
    if count and not cluster.address:
        return Supply(device, (count,)), device.memory_bytes(), True
    count = _ASSUMED_DEVICES if cluster.devices == "auto" else cluster.devices
    size = _ASSUMED_DEVICES if cluster.address else count
    nodes = tuple(min(size, left) for left in range(count, 0, -size))
    print(
        f"Assuming {count} {device.ray_resource}(s) of {_ASSUMED_BYTES // 2**30} GiB, "
        f"on {len(nodes)} node(s)."
    )
    return Supply(device, nodes), _ASSUMED_BYTES, False
