"""Ending the actors that make no progress, so that they are replaced like dead ones."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from agentic_rl.cluster.actor import Actor, ActorPlacement, WorkerGroup
from agentic_rl.cluster.layout import SAMPLER, TRAINER
from agentic_rl.cluster.monitor import Member, exiting_if_stuck, poll_interval_s, stall_message
from agentic_rl.cluster.node_actor import NodeActor
from agentic_rl.cluster.reaper import FOLDER_VARIABLE
from agentic_rl.cluster.relay import relays_of
from agentic_rl.errors import ProcessDiedError
from agentic_rl.runtime import heartbeat
from agentic_rl.runtime.log import logger
from agentic_rl.runtime.restarts import Restarts

_Answer = TypeVar("_Answer")
# A run that was told to stop waits no longer than this for progress.
STOPPING_LIMIT_S = 60.0
_LEAST_NODE_LIMIT_S = 30.0  # it may be fetching stacks, or waiting for a killed process to go


@dataclass
class _Watched:
    actor: Actor
    node_id: str
    quiet_s: float = 0.0
    is_ended: bool = False


class Watchdog:
    """Ends the processes that have stopped making progress.

    It asks each node, not each actor, so a stuck process need not answer.

    A sampler or a worker beats by itself while it has nothing to do. The trainer's ranks wait for
    each other, so the trainer is stuck only if it has a call to answer and none of them advances.

    Time is counted in rounds, and so stands still while the whole job is suspended.
    """

    def __init__(self, nodes: Mapping[str, Actor], limit_s: float, restarts: Restarts) -> None:
        self._nodes, self._restarts = nodes, restarts
        self._relays = relays_of(nodes)
        self._usual_limit_s, self._interval_s = limit_s, poll_interval_s(limit_s)
        self._watched: dict[Member, _Watched] = {}
        self._questions: dict[str, asyncio.Task[set[Member]]] = {}
        self._unanswered_s: dict[str, float] = defaultdict(float)
        self._trainer_quiet_s, self._trainer_answers = 0.0, 0

    async def launch(
        self, role: str, code: type, places: Mapping[int, ActorPlacement], **options: Any
    ) -> WorkerGroup:
        """New actors, by number. Whatever is left of those that had these numbers ends first."""
        members = {Member(role, number): place for number, place in places.items()}
        await self._end(members.keys() & self._watched.keys())
        for member, place in members.items():
            file = member.file(Path(place.environment[FOLDER_VARIABLE]))
            environment = place.environment | {heartbeat.FILE_VARIABLE: str(file)}
            actor = Actor.launch(role, code, replace(place, environment=environment), **options)
            actor.relay = self._relays[place.node_id]
            self._watched[member] = _Watched(actor, place.node_id)
        return WorkerGroup([self._watched[member].actor for member in members])

    @asynccontextmanager
    async def watching(self) -> AsyncIterator[None]:
        """If the trainer or a node is stuck, what runs inside this ends with `ProcessDiedError`."""
        body, threads = asyncio.current_task(), _CountedThreads()
        assert body
        asyncio.get_running_loop().set_default_executor(threads)
        watch, beat = asyncio.create_task(self._watch()), asyncio.create_task(self._beat(threads))

        def interrupt(_: object) -> None:
            body.cancel()

        watch.add_done_callback(interrupt)
        try:
            with (
                exiting_if_stuck("driver", self._usual_limit_s) as working,
                working.running(),
            ):
                yield
        except asyncio.CancelledError:
            if watch.done():
                await watch
            raise
        finally:
            watch.remove_done_callback(interrupt)
            for task in (watch, beat, *self._questions.values()):
                if not task.cancel() and not task.cancelled():
                    task.exception()  # or asyncio would print it

    @property
    def _limit_s(self) -> float:
        is_stopping = self._restarts.is_stopping
        return min(self._usual_limit_s, STOPPING_LIMIT_S) if is_stopping else self._usual_limit_s

    @property
    def _node_limit_s(self) -> float:
        return max(self._limit_s, _LEAST_NODE_LIMIT_S)

    async def _beat(self, threads: "_CountedThreads") -> NoReturn:
        """The driver is well if its loop turns, unless it waits for what nothing else watches."""
        while True:
            await asyncio.sleep(self._interval_s / 2)
            if self._trainer_is_called() or not (threads.running or self._restarts.is_stopping):
                heartbeat.beat()

    async def _watch(self) -> NoReturn:
        while True:
            await asyncio.sleep(self._interval_s)
            self._count(self._stalled())
            await self._judge()

    def _stalled(self) -> set[Member]:
        """What the nodes said of the last round. One that is late is not waited for."""
        stalled: set[Member] = set()
        by_node = self._by_node(self._watched)
        for node_id, node in self._nodes.items():
            question = self._questions.get(node_id)
            if question and not question.done():
                self._unanswered_s[node_id] += self._interval_s
                if self._unanswered_s[node_id] >= self._node_limit_s:
                    raise self._silent_node()
                continue
            stalled |= question.result() if question else set()
            self._unanswered_s[node_id] = 0.0
            asking = node.call(NodeActor.stalled, by_node[node_id])
            self._questions[node_id] = asyncio.create_task(asking)
        return stalled

    def _count(self, stalled: set[Member]) -> None:
        """A member whose node is late keeps its count, and the trainer gets no worse for it."""
        for member, watched in self._watched.items():
            if not self._unanswered_s[watched.node_id]:
                # An actor starts to beat in its first call.
                is_quiet = member in stalled and watched.actor.calls and not watched.is_ended
                watched.quiet_s = watched.quiet_s + self._interval_s if is_quiet else 0.0
        ranks = [self._watched[member] for member in self._members(TRAINER)]
        before, self._trainer_answers = self._trainer_answers, sum(r.actor.answers for r in ranks)
        if before != self._trainer_answers or not self._trainer_is_called():
            self._trainer_quiet_s = 0.0
        else:
            waited_s = self._trainer_quiet_s + self._interval_s
            self._trainer_quiet_s = min(waited_s, *(rank.quiet_s for rank in ranks))

    async def _judge(self) -> None:
        limit_s, ranks = self._limit_s, self._members(TRAINER)
        others = {m: w.quiet_s for m, w in self._watched.items() if m.role != TRAINER}
        stuck = {member for member, quiet_s in others.items() if quiet_s >= limit_s}
        trainer_is_stuck = self._trainer_quiet_s >= limit_s
        if trainer_is_stuck:  # in a sync it may only be waiting, and samplers cost less to replace
            stuck |= {m for m in self._members(SAMPLER) if others[m] >= limit_s / 2}
        has_sampler = any(member.role == SAMPLER for member in stuck)
        if trainer_is_stuck and not has_sampler:
            await self._report("the trainer", ranks)
            raise ProcessDiedError(TRAINER, f"it made no progress for {limit_s:g} s")
        if stuck:
            trainer_waits = has_sampler and self._trainer_quiet_s >= limit_s / 2
            who = " and ".join(f"a {role}" for role in sorted({member.role for member in stuck}))
            judged = {member: self._watched[member] for member in stuck}
            await self._report(who, [*stuck, *(ranks if trainer_waits else [])])
            # One may have died, and been replaced, while the stacks were fetched.
            await self._end([member for member in stuck if self._watched[member] is judged[member]])
            if has_sampler:
                self._trainer_quiet_s = 0.0

    async def _end(self, members: Collection[Member]) -> None:
        for watched in (self._watched[member] for member in members):
            watched.quiet_s, watched.is_ended = 0.0, True
            watched.actor.kill()
        await self._ask(NodeActor.end, members)  # Ray ends no frozen process, and no grandchild

    async def _report(self, who: str, members: list[Member]) -> None:
        stacks = [one for some in await self._ask(NodeActor.stacks, members) for one in some]
        logger.warning(stall_message(who, self._limit_s, stacks))

    async def _ask(
        self, method: Callable[[NodeActor, list[Member]], _Answer], members: Iterable[Member]
    ) -> list[_Answer]:
        """Asks each node about its own members."""
        by_node = self._by_node(members).items()
        answers = asyncio.gather(*(self._nodes[n].call(method, some) for n, some in by_node))
        try:
            return await asyncio.wait_for(answers, self._node_limit_s)
        except asyncio.TimeoutError:
            raise self._silent_node() from None

    def _silent_node(self) -> ProcessDiedError:
        return ProcessDiedError("node", f"it gave no answer for {self._node_limit_s:g} s")

    def _by_node(self, members: Iterable[Member]) -> dict[str, list[Member]]:
        by_node = defaultdict(list)
        for member in members:
            by_node[self._watched[member].node_id].append(member)
        return by_node

    def _members(self, role: str) -> list[Member]:
        return [member for member in self._watched if member.role == role]

    def _trainer_is_called(self) -> bool:
        return not WorkerGroup(
            [self._watched[rank].actor for rank in self._members(TRAINER)]
        ).is_idle


class _CountedThreads(ThreadPoolExecutor):
    """The executor of `asyncio.to_thread`, in which the driver writes its files."""

    def __init__(self) -> None:
        super().__init__()
        self.running: set[Future[Any]] = set()

    def submit(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future = super().submit(call, *args, **kwargs)
        self.running.add(future)
        future.add_done_callback(self._finished)
        return future

    def _finished(self, future: Future[Any]) -> None:
        self.running.discard(future)
        heartbeat.beat()
