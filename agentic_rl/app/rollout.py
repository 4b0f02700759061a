"""`agentic_rl rollout`: a few episodes, to read or to debug."""

import asyncio
from argparse import Namespace

from agentic_rl.agents.library import read_library
from agentic_rl.agents.policy import Policy
from agentic_rl.app.in_process import Local, in_process
from agentic_rl.app.start_model import with_checkpoint_as_folder
from agentic_rl.app.tasks import open_train_tasks
from agentic_rl.cluster.reaper import reaping
from agentic_rl.config.schema import Config
from agentic_rl.core.episode import Episode, grade_overflows
from agentic_rl.core.loop import GroupRequest
from agentic_rl.data.sets import TaskSets
from agentic_rl.errors import UserError
from agentic_rl.loop.records import write_episodes
from agentic_rl.report.episodes import LEGEND, show_episode
from agentic_rl.runtime.seeds import derive_seed

_NO_TIMEOUT_S = 1e6  # the clock would run on at a breakpoint


@reaping()
def rollout(config: Config, flags: Namespace) -> None:
    if flags.save and flags.save.exists():
        raise UserError(f"--save: {flags.save} exists; choose another name")
    tasks = open_train_tasks(config)
    config = config.with_values({"agent.timeout_s": _NO_TIMEOUT_S})
    library = read_library(flags.library) if flags.library else {}
    with (
        with_checkpoint_as_folder(config, flags.checkpoint) as config,
        in_process(config, lessons=library.copy if library else None) as local,
    ):
        if isinstance(local.untaught, Policy):
            print(LEGEND)
        episodes = asyncio.run(_run(local, tasks, flags))
    if flags.save:
        write_episodes(flags.save, episodes)
    if failed := sum(bool(episode.failure) for episode in episodes):
        raise UserError(f"{failed} of {len(episodes)} episodes failed")


async def _run(local: Local, tasks: TaskSets, flags: Namespace) -> list[Episode]:
    settings, episodes = local.config.rollout.sampling, []
    decode = local.untaught.codec.decode if isinstance(local.untaught, Policy) else None
    others = {name: m.codec.decode for name, m in local.others.items() if isinstance(m, Policy)}
    async with local.running() as runner:
        for row in range(min(flags.tasks, len(tasks))):
            seed = derive_seed(local.config.run.seed, "train", row)
            request = GroupRequest(row, tasks[row], flags.samples, settings, seed, step=1)
            [group] = grade_overflows(await runner.run([request]))
            for episode in group.episodes:
                show_episode(episode, tasks.place(row), decode, others)
            episodes += group.episodes
    return episodes
