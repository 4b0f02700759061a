"""`agentic_rl rollout`: a few episodes, to read or to debug."""

import asyncio
from argparse import Namespace
from collections.abc import Sequence

from agentic_rl.agents.library import read_library
from agentic_rl.agents.policy import Policy
from agentic_rl.app.in_process import Local, in_process
from agentic_rl.app.inputs import open_tasks
from agentic_rl.cluster.reaper import reaping
from agentic_rl.config.schema import Config
from agentic_rl.core.episode import Episode, Task, grade_overflows
from agentic_rl.core.loop import GroupRequest
from agentic_rl.data.store import place_of
from agentic_rl.errors import UserError
from agentic_rl.loop.records import write_episodes
from agentic_rl.report.episodes import LEGEND, show_episode
from agentic_rl.runtime.seeds import derive_seed

_NO_TIMEOUT_S = 1e6  # the clock would run on at a breakpoint


@reaping()
def rollout(config: Config, flags: Namespace) -> None:
    if flags.save and flags.save.exists():
        raise UserError(f"--save: {flags.save} exists; choose another name")
    tasks = open_tasks(config.data.train, config)
    config = config.with_values({"agent.timeout_s": _NO_TIMEOUT_S})
    library = read_library(flags.library) if flags.library else {}
    with in_process(config, flags.checkpoint, lessons=library.copy if library else None) as local:
        if isinstance(local.untaught, Policy):
            print(LEGEND)
        episodes = asyncio.run(_run(local, local.config, tasks, flags))
    if flags.save:
        write_episodes(flags.save, episodes)
    if failed := sum(bool(episode.failure) for episode in episodes):
        raise UserError(f"{failed} of {len(episodes)} episodes failed")


async def _run(
    local: Local, config: Config, tasks: Sequence[Task], flags: Namespace
) -> list[Episode]:
    settings, episodes = config.rollout.sampling, []
    decode = local.untaught.codec.decode if isinstance(local.untaught, Policy) else None
    for row in range(min(flags.tasks, len(tasks))):
        seed = derive_seed(config.run.seed, "train", row)
        request = GroupRequest(row, tasks[row], flags.samples, settings, seed)
        [group] = grade_overflows(await local.runner.run([request]))
        place = place_of(tasks, row, config.data.train)
        for episode in group.episodes:
            show_episode(episode, place, decode)
        episodes += group.episodes
    return episodes
