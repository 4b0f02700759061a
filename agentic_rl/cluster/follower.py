"""The actor that holds a sampler's devices on a node other than its engine's."""

import os
from contextlib import suppress
from pathlib import Path

from agentic_rl.cluster.actor import WorkerGroup
from agentic_rl.cluster.monitor import join_run
from agentic_rl.errors import ProcessDiedError
from agentic_rl.runtime import heartbeat
from agentic_rl.samplers.backend import SamplerSettings


class FollowerActor:
    """The actor on each further node of an engine. It exits when one of its workers does."""

    def start(self, folder: Path, settings: SamplerSettings) -> None:
        join_run()
        heartbeat.beat_while(lambda: True)  # if it is stuck so is its engine, which is watched
        self._workers = settings.backend.follow(folder, on_death=lambda: os._exit(1))


async def end_together(engines: WorkerGroup, followers: WorkerGroup) -> None:
    """An engine would wait for a dead follower, so it ends too, and the samplers are replaced."""
    with suppress(ProcessDiedError):  # whoever calls an engine next reports a death
        await followers.watch()
    engines.kill()
