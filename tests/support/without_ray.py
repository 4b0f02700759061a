"""The training command with its real trainer, sampler and loop in this process, which is quick."""

import asyncio
from contextlib import AsyncExitStack, asynccontextmanager, nullcontext
from types import SimpleNamespace

from agentic_rl.agent_runners import UserAgent
from agentic_rl.app import train as command
from agentic_rl.app.build import build, cluster_plan
from agentic_rl.cli.main import main
from agentic_rl.cluster.actor import Actor
from agentic_rl.cluster.launch import Cluster, remote_roles
from agentic_rl.cluster.trainer import TrainerActor
from agentic_rl.core.episode import Group
from agentic_rl.core.loop import Meters
from agentic_rl.core.model import role_of
from agentic_rl.loop.episode_json import for_driver
from agentic_rl.samplers.embedded.sampler import EmbeddedSampler
from agentic_rl.trainers.hf.backend import Hf
from agentic_rl.trainers.megatron.backend import Megatron
from tests.support.local import load_weights, start_alone


def run_without_ray(monkeypatch):
    start_alone()
    for backend in (Megatron, Hf):
        monkeypatch.setattr(backend, "start", lambda *_: None)
    monkeypatch.setattr(command, "_run_with_restarts", lambda *args: asyncio.run(_run(*args)))


async def _run(setup, ray_cluster, progress, done):
    plan = cluster_plan(setup)
    here = _Here(plan)
    cluster = Cluster(remote_roles(here, plan.trainer), here, here, Meters())
    async with AsyncExitStack() as stack:
        if plan.workers.count:
            policy = plan.worker.policy.open(plan.model_folder, here)
            others = {n: own.open(here.samplers.get(n)) for n, own in plan.worker.others.items()}
            agent = UserAgent(plan.worker.agent)
            running = agent.running(policy, plan.worker.rollout, others=others)
            here.runner = await stack.enter_async_context(running)
        building = build(setup, cluster, progress, command.Restarts(0), asyncio.Event())
        await (await stack.enter_async_context(building)).run(setup.config.run.dir / "export")


class _Handle:
    """As Ray's handle of an actor."""

    def __init__(self, actor):
        self._actor = actor

    def __getattr__(self, name):
        async def remote(*args):
            return getattr(self._actor, name)(*args)

        return SimpleNamespace(remote=remote)


class _Here:
    """The trainer's ranks, the rollouts and the placement."""

    def __init__(self, plan):
        self._trainer = TrainerActor()
        self.samplers = {n: EmbeddedSampler(m.folder, m.settings) for n, m in plan.sampled.items()}
        self._synced = {role_of(n): self.samplers[n] for n, m in plan.sampled.items() if m.trains}
        self._trainer.start(plan.model_folder, plan.trainer, 0, None)
        self.sample = self.samplers["policy"].sample
        self.actors = [Actor("trainer", _Handle(self._trainer))]

    is_idle = True

    async def call(self, method, *args):
        return [method(self._trainer, *args)]

    async def call_each(self, method, arguments):
        return await self.call(method, *arguments[0])

    def put(self, value):
        return value

    def start(self, requests):
        async def group(request):
            [done] = await self.runner.run([request])
            return Group(list(map(for_driver, done.episodes)))

        return [asyncio.create_task(group(request)) for request in requests]

    @asynccontextmanager
    async def training(self):
        for sampler in self._synced.values():
            await sampler.sleep()
        yield

    accumulating = nullcontext

    async def publish(self, version):
        for role, sampler in self._synced.items():
            await load_weights(sampler, self._trainer._models[role].weights(), version)
            await sampler.wake()
        return {}


def command_without_ray(monkeypatch, capsys):
    """Returns a function that runs the command with some words, and gives all that it said."""
    run_without_ray(monkeypatch)

    def call(*words, status=0):
        capsys.readouterr()
        found = main(list(map(str, words)))
        said = "".join(capsys.readouterr())
        assert found == status, said
        return said

    return call
