"""Embodied jobs for tests, and the command with its real workers and rank in this process."""

import asyncio
import copy
from pathlib import Path
from types import SimpleNamespace

from agentic_rl.app.embodied import train as command
from agentic_rl.cluster.actor import Actor, WorkerGroup
from agentic_rl.devices.cpu import Cpu
from agentic_rl.embodied.cluster import Cluster, Worker
from agentic_rl.embodied.config import EmbodiedConfig
from agentic_rl.embodied.trainer import TrainerRank
from agentic_rl.embodied.worker import RolloutWorker
from agentic_rl.runtime.restarts import Restarts

FILE = Path(__file__).with_name("simulators.py")


def config_of(env="Point", options=None, **values):
    """A key is written `section__name`."""
    tree = {name: {} for name in EmbodiedConfig.model_fields}
    tree["env"] = {"path": f"{FILE}:{env}", "options": options or {}, "count": 2}
    tree["run"] = {"dir": "unused"}
    for key, value in values.items():
        section, name = key.split("__")
        tree[section][name] = value
    return EmbodiedConfig.model_validate(tree)


def started(config):
    worker, rank = RolloutWorker(), TrainerRank()
    rank.start(config, worker.start(config, 0, Cpu()), Cpu())
    return worker, rank


def run_without_ray(monkeypatch):
    monkeypatch.setattr(command, "_run_with_restarts", lambda *args: asyncio.run(_run(*args)))
    monkeypatch.setattr("agentic_rl.report.live_report._write", lambda _: None)


async def _run(config, layout, ray_cluster, progress):
    async def launch():
        return Actor("simulator", _Handle(RolloutWorker()))

    restarts, ranks = Restarts(config.run.max_restarts), [Actor("trainer", _Handle(TrainerRank()))]
    workers = [Worker(launch, (config, n, Cpu()), restarts) for n in range(config.env.workers)]
    cluster = await Cluster.start(config, Cpu(), WorkerGroup(ranks), workers)
    training = await command.build(config, cluster, progress, restarts, asyncio.Event())
    await training.run(config.run.dir / "export")


class _Handle:
    """As Ray's handle of an actor: other work goes on during a call, and answers are copies."""

    def __init__(self, actor):
        self._actor = actor

    def __getattr__(self, name):
        async def remote(*args):
            await asyncio.sleep(0)
            return copy.deepcopy(getattr(self._actor, name)(*args))

        return SimpleNamespace(remote=remote)
