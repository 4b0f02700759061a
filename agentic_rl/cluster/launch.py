"""Starting a run's actors, and giving the loop its handles on them."""

import asyncio
import itertools
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from agentic_rl.agents.roles_config import key_of
from agentic_rl.cluster.actor import MAX_CALLS, Actor, ActorPlacement, WorkerGroup
from agentic_rl.cluster.config import ClusterConfig
from agentic_rl.cluster.follower import FollowerActor, end_together
from agentic_rl.cluster.layout import REWARD_MODEL, SAMPLER, TRAINER, Layout
from agentic_rl.cluster.nodes import ResourcePool
from agentic_rl.cluster.probes import require_sound_sleep
from agentic_rl.cluster.reaper import marks
from agentic_rl.cluster.reward_model import RemoteRewardModel, RewardModelActor, ScoredInTurns
from agentic_rl.cluster.rollout_worker import RolloutPool, Worker, WorkerSettings
from agentic_rl.cluster.router import BalancerActor, Router
from agentic_rl.cluster.sampler import SamplerActor
from agentic_rl.cluster.supervisor import SamplerSupervisor, Started
from agentic_rl.cluster.trainer import RemoteModel, TrainerActor
from agentic_rl.cluster.watchdog import Watchdog
from agentic_rl.cluster.weight_sender import Link
from agentic_rl.cluster.weight_sync import WeightSync, engines_of
from agentic_rl.cluster.worker_plan import WorkerPlan
from agentic_rl.core.episode import POLICY
from agentic_rl.core.loop import Meters, Metrics, Placement, Rollouts
from agentic_rl.core.model import Roles, role_of
from agentic_rl.devices.rendezvous import FileRendezvous, Rendezvous
from agentic_rl.errors import ProcessDiedError, UserError
from agentic_rl.loop.config import RunConfig
from agentic_rl.loop.feed import GradedRollouts
from agentic_rl.reward_model.model import RewardModelSettings
from agentic_rl.runtime.restarts import Restarts
from agentic_rl.samplers.backend import LOOPBACK, ReplicaRank, SamplerSettings
from agentic_rl.trainers.backend import TrainerSettings
from agentic_rl.weights.transports import Broadcast, SharedMemory


@dataclass(frozen=True)
class SampledModel:
    folder: Path
    settings: SamplerSettings
    layout: Layout  # with this model's samplers
    trains: bool = True


@dataclass(frozen=True)
class ClusterPlan:
    config: ClusterConfig
    run: RunConfig
    layout: Layout
    model_folder: Path
    trainer: TrainerSettings
    sampler: SamplerSettings
    worker: WorkerSettings
    workers: WorkerPlan
    whole_batches: bool
    reward_model: RewardModelSettings | None = None
    episodes_per_step: int = 1
    others: dict[str, SampledModel] = field(default_factory=dict)  # the local `roles.models`

    @property
    def sampled(self) -> dict[str, SampledModel]:
        return {POLICY: SampledModel(self.model_folder, self.sampler, self.layout), **self.others}


@dataclass(frozen=True)
class Cluster:
    """The running actors, behind the protocols that the loop calls."""

    roles: Roles
    rollouts: Rollouts
    placement: SamplerSupervisor
    meters: Meters
    start_s: float = 0.0  # that its processes took
    device_bytes: int = 0


@asynccontextmanager
async def launch(
    plan: ClusterPlan, rendezvous: Rendezvous, restarts: Restarts
) -> AsyncIterator[Cluster]:
    """Starts the trainer, the samplers and the rollout workers, and yields handles on them."""
    started = time.monotonic()
    shared = {"model.path": plan.model_folder, "run.dir": plan.run.dir}
    shared |= {"reward_model.path": plan.reward_model.folder} if plan.reward_model else {}
    shared |= {f"{key_of(name)}.path": model.folder for name, model in plan.others.items()}
    labels = plan.config.nodes if plan.config.address else {}
    resources = await ResourcePool.make(plan.layout, shared, labels)
    watchdog = Watchdog(resources.holders, plan.run.stall_timeout_s, restarts)
    async with watchdog.watching():
        ranks, busy = enumerate(plan.layout.roles[TRAINER].devices), range(plan.layout.devices)
        fsdp = plan.trainer.backend.uses_fsdp
        places = {rank: resources.place([at], busy, trains=True, fsdp=fsdp) for rank, at in ranks}
        trainer = await watchdog.launch(TRAINER, TrainerActor, places)
        models = _Models(plan, trainer, resources, watchdog, rendezvous)
        workers = [
            Worker(n, place, watchdog, plan.model_folder, plan.worker, restarts)
            for n, place in enumerate(resources.worker_places(plan.workers))
        ]
        try:
            workers_started = asyncio.gather(*(worker.actor for worker in workers))
            first, _ = await asyncio.gather(models.start_samplers(), workers_started)
            supervisor = SamplerSupervisor(first, models.start_samplers, restarts)
            pool = RolloutPool(workers, supervisor, plan.workers, whole_batches=plan.whole_batches)
            rollouts = await models.with_reward_model(pool, supervisor)
            meters = ClusterMeters(trainer, supervisor, plan.layout.devices, plan.run)
            roles, start_s = remote_roles(trainer, plan.trainer), time.monotonic() - started
            device_bytes = await trainer.actors[0].call(TrainerActor.device_bytes)
            yield Cluster(roles, rollouts, supervisor, meters, start_s, device_bytes)
        finally:
            models.stop_watching()
            await asyncio.gather(*(worker.close() for worker in workers))
        with suppress(ProcessDiedError):  # the work is done, and a dead sampler needs no closing
            for samplers in (supervisor.samplers, *supervisor.samplers.others.values()):
                await samplers.replicas.call(SamplerActor.close)


def remote_roles(ranks: WorkerGroup, settings: TrainerSettings) -> Roles:
    specs = settings.models
    models = {role: RemoteModel(ranks, role, role_of(spec.owner)) for role, spec in specs.items()}
    return Roles(models, [role for role, spec in specs.items() if not spec.trains], settings.others)


@dataclass(frozen=True)
class _SamplerPart:
    """What one actor runs: an engine's devices on one node."""

    devices: list[int]
    settings: SamplerSettings


@dataclass(frozen=True)
class _Samplers:
    """One model's actors, which are launched and not yet started."""

    router: Router
    followers: WorkerGroup
    folder: Path
    leading: list[_SamplerPart]
    following: list[_SamplerPart]

    async def start(self, episodes: int) -> None:
        engines, folder = self.router.replicas, self.folder
        following = [(folder, part.settings) for part in self.following]
        await asyncio.gather(
            engines.call_each(SamplerActor.start, [(folder, p.settings) for p in self.leading]),
            self.followers.call_each(FollowerActor.start, following),
        )
        if balancer := self.router.balancer:
            await balancer.call(BalancerActor.start, engines, episodes)


class _Models:
    """The trainer, which starts at once, and any number of sets of samplers for it.

    A set has the samplers of every model, so one death replaces them all.
    """

    def __init__(
        self,
        plan: ClusterPlan,
        trainer: WorkerGroup,
        resources: ResourcePool,
        watchdog: Watchdog,
        rendezvous: Rendezvous,
    ) -> None:
        self._plan, self._resources, self._rendezvous = plan, resources, rendezvous
        self._generations = itertools.count()
        self._followers_watches: list[asyncio.Task[None]] = []
        self.trainer, self._watchdog, ranks = trainer, watchdog, range(len(trainer.actors))
        arguments = [(plan.model_folder, plan.trainer, rank, rendezvous) for rank in ranks]
        self._trainer_started = asyncio.create_task(
            trainer.call_each(TrainerActor.start, arguments)
        )
        self._reward_model = asyncio.create_task(self._start_reward_model())

    async def with_reward_model(self, pool: Rollouts, samplers: SamplerSupervisor) -> Rollouts:
        if not (model := await self._reward_model):
            return pool
        if self._plan.layout.reward_model_takes_turns:
            return ScoredInTurns(pool, model, samplers.vacated)
        return GradedRollouts(pool, model.grade)

    async def _start_reward_model(self) -> RemoteRewardModel | None:
        layout = self._plan.layout
        if not (settings := self._plan.reward_model):
            return None
        own, takes_turns = layout.roles[REWARD_MODEL], layout.reward_model_takes_turns
        busy = own.devices if takes_turns else range(layout.devices)
        places = {
            n: self._resources.place(own.replica(n), busy) for n in range(own.parallelism.data)
        }
        replicas = await self._watchdog.launch(
            REWARD_MODEL, RewardModelActor, places, max_concurrency=MAX_CALLS
        )
        if takes_turns and self._starts_in_turn:
            await self._offload_trainer()
        await replicas.call(RewardModelActor.start, settings)
        if takes_turns:
            await replicas.call(RewardModelActor.sleep)
        return RemoteRewardModel(replicas, settings.config)

    @property
    def _starts_in_turn(self) -> bool:
        """An engine may size its cache by the memory that it finds free, so it must start last."""
        layout = self._plan.layout
        return layout.takes_turns and (layout.device.is_accelerator or self._plan.trainer.offloads)

    async def _offload_trainer(self) -> None:
        await self._trainer_started
        await self.trainer.call(TrainerActor.offload, "everything")

    async def start_samplers(self) -> Started:
        self.stop_watching()
        generation, numbers, plan = next(self._generations), itertools.count(), self._plan
        sets = {n: await self._launch_samplers(n, generation, numbers) for n in plan.sampled}
        samplers = replace(sets[POLICY].router, others={n: sets[n].router for n in plan.others})
        try:
            if self._starts_in_turn:
                await asyncio.gather(self._offload_trainer(), self._reward_model)
            starts = (own.start(plan.episodes_per_step) for own in sets.values())
            await asyncio.gather(self._trainer_started, *starts)
            self._followers_watches = [
                asyncio.create_task(end_together(own.router.replicas, own.followers))
                for own in sets.values()
                if own.following
            ]
            return samplers, await self._placement(samplers)
        except ProcessDiedError:
            self.trainer.kill()  # it may be waiting for the dead, and so would any call to it
            raise

    def stop_watching(self) -> None:
        for watch in self._followers_watches:
            watch.cancel()

    async def _launch_samplers(
        self, name: str, generation: int, numbers: Iterator[int]
    ) -> _Samplers:
        """`numbers` are for the watchdog, to which all the models' actors are samplers."""
        model = self._plan.sampled[name]
        leading, following = self._sampler_parts(model, f"{name}-{generation}")
        first, later = ({next(numbers): part for part in some} for some in (leading, following))
        # The followers come first, so that the last ones are gone before any engine starts.
        followers = await self._launch(FollowerActor, later)
        engines = await self._launch(SamplerActor, first, max_concurrency=MAX_CALLS)
        balancer = await self._launch_balancer(next(numbers)) if len(leading) > 1 else None
        router = Router(engines, balancer, generation)
        return _Samplers(router, followers, model.folder, leading, following)

    def _sampler_parts(
        self, model: SampledModel, label: str
    ) -> tuple[list[_SamplerPart], list[_SamplerPart]]:
        """Returns the first part of each engine, and the others."""
        layout, resources = model.layout, self._resources
        leading: list[_SamplerPart] = []
        following: list[_SamplerPart] = []
        for replica in range(layout.replicas):
            devices, size = layout.replica_devices(replica), layout.sampler.tensor
            engines = [resources.by_node(devices[n:][:size]) for n in range(0, len(devices), size)]
            parts = [part for engine in engines for part in engine]
            if len(set(map(len, parts))) > 1 or 1 < len(engines) < len(parts):
                raise UserError("another job has taken devices, so a sampler no longer fits")
            spans, name = len(resources.by_node(devices)) > 1, f"replica-{replica}-{label}"
            meets = self._rendezvous if spans else FileRendezvous(resources.node(devices[0]).folder)
            for number, part in enumerate(parts):
                address = resources.node(part[0]).address if spans else LOOPBACK
                rank = ReplicaRank(number, len(parts), address, meets, name)
                sleeps = devices[0] in layout.roles[TRAINER].devices
                settings = replace(
                    model.settings, sleeps=sleeps, rank=rank if len(parts) > 1 else None
                )
                is_leading = any(part is engine[0] for engine in engines)
                (leading if is_leading else following).append(_SamplerPart(part, settings))
        return leading, following

    async def _launch(
        self, code: type, parts: dict[int, _SamplerPart], **options: int
    ) -> WorkerGroup:
        layout = self._plan.layout
        is_alone = not (layout.own_engines or self._plan.others)
        busy = layout.roles[SAMPLER].devices if is_alone else range(layout.devices)
        places = {n: self._resources.place(part.devices, busy) for n, part in parts.items()}
        return await self._watchdog.launch(SAMPLER, code, places, **options)

    async def _launch_balancer(self, number: int) -> Actor:
        """Starts the load balancer. It counts as a sampler, and is replaced with them."""
        node = self._resources.node(0)
        places = {number: ActorPlacement(node.id, marks(node.folder))}
        group = await self._watchdog.launch(
            SAMPLER, BalancerActor, places, max_concurrency=MAX_CALLS
        )
        return group.actors[0]

    async def _placement(self, samplers: Router) -> Placement:
        plan, context = self._plan, self._plan.sampler.context_tokens
        sync = await self._connected(POLICY, samplers)
        trained = (name for name, model in plan.others.items() if model.trains)
        sync.others = [await self._connected(name, samplers.others[name]) for name in trained]
        # Only the first time, as later the trainer has other weights.
        if plan.sampler.backend.sleep_is_in_doubt and not samplers.generation:
            await require_sound_sleep(sync, samplers, context)
        return sync

    async def _connected(self, name: str, samplers: Router) -> WeightSync:
        model, keys, links = (
            self._plan.sampled[name],
            self._plan.config,
            self._links(name, samplers),
        )
        size, context = keys.bucket_bytes, model.settings.context_tokens
        is_stale = bool(keys.max_staleness)
        sync = WeightSync(
            model.layout, self.trainer, samplers, links, size, context, is_stale, name
        )
        await sync.connect()
        return sync

    def _links(self, model: str, samplers: Router) -> list[Link]:
        """Two processes on one device cannot be in one collective, so those share memory."""
        layout, via_host = self._plan.sampled[model].layout, self._plan.config.sync_via_host
        device, size, first = layout.device, layout.sampler.tensor, layout.roles[SAMPLER].first
        sharing, apart = (engines_of(layout, samplers.replicas, sharing=s) for s in (True, False))
        name = f"weights-{model}-{samplers.generation}"
        links: list[Link] = [
            (SharedMemory(device, size * len(sharing.actors), via_host, first), sharing),
            (Broadcast(device, size * len(apart.actors), self._rendezvous, name), apart),
        ]
        return [(transport, engines) for transport, engines in links if engines.actors]


@dataclass
class ClusterMeters(Meters):
    """Each is traced in its own phase, as an NPU serves one process's profiler at a time."""

    trainer: WorkerGroup
    supervisor: SamplerSupervisor
    devices: int
    run: RunConfig
    _readings: Metrics = field(default_factory=dict, init=False)

    @asynccontextmanager
    async def during(self, phase: Literal["rollout", "train"], step: int) -> AsyncIterator[None]:
        traces = self.run.dir / "traces" if step == self.run.profile_step else None
        if phase == "train":
            await self.trainer.actors[0].call(TrainerActor.start_meter, traces)
            yield
            self._readings |= await self.trainer.actors[0].call(TrainerActor.stop_meter)
            return
        # Whoever needs a dead sampler next reports its death, and replaces it.
        with suppress(ProcessDiedError):
            await self._metered_sampler.call(SamplerActor.start_meter, traces)
        yield
        with suppress(ProcessDiedError):
            self._readings |= await self._metered_sampler.call(SamplerActor.stop_meter)

    def read(self, step: Metrics) -> Metrics:
        tokens_per_s = step["tokens/total"] / step["time/step"]
        readings, self._readings = self._readings, {}
        return readings | {"speed/tokens_per_device_s": tokens_per_s / self.devices}

    @property
    def _metered_sampler(self) -> Actor:
        """The last, which in a hybrid placement has its devices to itself."""
        return self.supervisor.samplers.replicas.actors[-1]
