"""The training loop. It knows no method, no back end and no tokens."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Generic, TypeVar

from agentic_rl.core.episode import Group
from agentic_rl.core.loop import Algorithm, Learned, Meters, Metrics, Placement, Progress
from agentic_rl.core.model import Learners
from agentic_rl.errors import ProcessDiedError, RewardModelDiedError, StoppedError, UserError
from agentic_rl.loop.best import Best
from agentic_rl.loop.checkpoints import Checkpoints, RunState
from agentic_rl.loop.evaluation import Evaluator
from agentic_rl.loop.feed import Admitted, Feed
from agentic_rl.loop.guards import BeforeUpdateError, Guards
from agentic_rl.loop.metrics import episodes_of
from agentic_rl.loop.records import Records
from agentic_rl.loop.streaming import Part, Stream, Streaming
from agentic_rl.loop.timeline import Timeline
from agentic_rl.runtime.files import flush, replacing
from agentic_rl.runtime.log import logger
from agentic_rl.runtime.restarts import Restarts

_Roles = TypeVar("_Roles", bound=Learners)
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class StepSchedule:
    steps: int
    eval_every: int  # 0 evaluates only before the first step and after the last
    save_every: int  # 0 saves nothing on schedule
    max_staleness: int = 0  # for a feed that has no bound, `steps`
    first: int = 0  # the step that the run starts after: 0, or that of another run's checkpoint
    last_timed: int = 0  # steps up to this one are sampled alone, so that their times are their own

    def steps_to_sample(self, step: int) -> range:
        """This one, and the later ones that its weights are fresh enough for."""
        ahead = self.max_staleness if step > self.last_timed else 0
        return range(step, min(step + ahead, self.steps) + 1)

    def evaluates(self, step: int) -> bool:
        is_due = self.eval_every and step % self.eval_every == 0
        return step in (self.first, self.steps) or bool(is_due)

    def saves(self, step: int) -> bool:
        return bool(self.save_every) and (step == self.steps or step % self.save_every == 0)


@dataclass
class Training(Generic[_Roles]):
    schedule: StepSchedule
    feed: Feed
    algorithm: Algorithm[_Roles]
    roles: _Roles
    placement: Placement
    evaluation: Evaluator | None
    guards: Guards
    measure: Callable[[list[Group], int, Metrics, Metrics], Metrics]  # as `step_metrics` does
    records: Records
    checkpoints: Checkpoints
    progress: Progress
    restarts: Restarts
    stop: asyncio.Event
    meters: Meters = field(default_factory=Meters)
    best: Best | None = None
    streaming: Streaming | None = None
    # It is given each finished step's figures. If it raises, that step is saved first.
    on_step: Callable[[int, Metrics], Awaitable[None]] | None = None
    _times: Metrics = field(default_factory=dict, init=False)
    _timeline: Timeline = field(default_factory=Timeline, init=False)
    # The last step, for as long as the trainer holds just that and no checkpoint does.
    _unsaved: RunState | None = field(default=None, init=False)

    async def run(self, export_dir: Path) -> None:
        state = await asyncio.to_thread(self.checkpoints.latest)
        await (self._resume(state) if state else self._begin())
        async with self._saving_on_error():
            step = state.step if state else 0
            while step < self.schedule.steps and not self._is_out_of_patience(step):
                await self._step(step := step + 1)
                await self.checkpoints.raise_if_failed()
            if self.schedule.save_every:
                await self._begin_save()
            await self._wait_for_save()
            with self._phase("export"), replacing(export_dir) as scratch:
                await self.roles.export(scratch)
                await asyncio.to_thread(flush, scratch)

    def _is_out_of_patience(self, step: int) -> bool:
        best = self.best if self.schedule.evaluates(step) else None
        return bool(best and best.patience and best.is_out_of_patience(self.records.metrics()))

    async def _step(self, step: int) -> None:
        self._timeline = Timeline(asyncio.get_running_loop().time())
        stream = Stream(self.streaming) if self.streaming else None
        async with self._recording() as record:
            async with self.meters.during("train", step) if stream else nullcontext():
                groups = await self._rollout(step, stream)
                record(partial(self.records.add_episodes, step, episodes_of(groups)))
                self.guards.after_rollout(groups, step, self.schedule.max_staleness)
                async with nullcontext() if stream else self.meters.during("train", step):
                    learned = await self._train(groups, stream)
            self.guards.after_update(learned.metrics, step)
            if learned.advantages:
                record(partial(self.records.add_advantages, step, learned.advantages))
            with self._phase("sync"):
                synced = await self.placement.publish(version=step)
        metrics = self.measure(groups, step, learned.metrics, synced)
        await self._after_step(step, metrics | self.feed.metrics)

    async def _rollout(self, step: int, stream: Stream | None) -> list[Group]:
        async with self.meters.during("rollout", step):
            with self._phase("rollout"):
                admitted = self.feed.admit(self.schedule.steps_to_sample(step))
                if not stream:
                    return await self._take(admitted, None)
                taking = asyncio.create_task(self._take(admitted, stream))
                try:
                    await stream.feed_until(taking, self._accumulate)
                    return await taking
                finally:
                    taking.cancel()

    async def _take(self, admitted: Admitted, stream: Stream | None) -> list[Group]:
        def on_finished(place: int, group: Group) -> None:
            self._timeline.group_finished()
            if stream:
                stream.add(place, group)

        with self._timeline.span("sample"):
            groups = await unless_stopped(self.feed.take(on_finished), self.stop)
        self._timeline.sampled(len(groups), admitted)
        return groups

    async def _accumulate(self, part: Part) -> None:
        async with self._timeline.span_on(self.placement.accumulating(), "accumulate"):
            before, self._unsaved = self._unsaved, None  # a rank that fails may hold up the others
            await self.algorithm.accumulate(part, self.roles)
            self._unsaved = before

    async def _train(self, groups: list[Group], stream: Stream | None) -> Learned:
        with self._phase("train"):
            for part in stream.rest(groups) if stream else ():
                await self._accumulate(part)
            async with self._timeline.span_on(self.placement.training(), "learn"):
                before, self._unsaved = self._unsaved, None
                try:
                    return await self.algorithm.learn(groups, self.roles)
                except BeforeUpdateError:
                    self._unsaved = before
                    raise

    @asynccontextmanager
    async def _recording(self) -> AsyncIterator[Callable[[Callable[[], None]], None]]:
        """Records are written while the step goes on, and even if it fails."""
        writes: list[asyncio.Task[None]] = []
        try:
            yield lambda write: writes.append(asyncio.create_task(asyncio.to_thread(write)))
        finally:
            with self._phase("record"):
                await asyncio.gather(*writes)

    @asynccontextmanager
    async def _saving_on_error(self) -> AsyncIterator[None]:
        try:
            with closing(self.feed):
                yield
        except Exception as error:
            if isinstance(error, ProcessDiedError) and not isinstance(error, RewardModelDiedError):
                raise  # the trainer is dead, or may be waiting for the dead
            try:
                await self._save_at_last()
            except ProcessDiedError:
                raise
            except UserError as failure:
                raise UserError(f"{error}\nThe last step could not be saved: {failure}") from error
            # The signal may have reached a sampler's engine too, which the saving did not need.
            if self.stop.is_set() and isinstance(error.__cause__, ProcessDiedError):
                raise StoppedError from error
            raise
        finally:
            self.checkpoints.abandon()

    async def _begin(self) -> None:
        self.records.forget_from(0)
        if self.best:
            self.best.set_aside()
        if self.evaluation:
            self._log(0, await self._evaluate(0, self.evaluation))

    async def _resume(self, state: RunState) -> None:
        self.progress.phase("resume")
        self.feed.taken = state.groups_taken
        async with self.placement.training():
            await self.checkpoints.load(state, self.roles)
        await self.placement.publish(version=state.step)
        self.algorithm.load_state_dict(state.algorithm)
        self.guards.resume_skips(state.skipped_steps)
        self._roll_back_to(state.step)
        due = self.schedule.evaluates(state.step) and not self.records.has(
            state.step, "eval/reward"
        )
        if self.evaluation and due:  # the run stopped during this evaluation
            self.records.amend(state.step, await self._evaluate(state.step, self.evaluation))
            self._times.clear()

    def _roll_back_to(self, step: int) -> None:
        self.checkpoints.set_aside_after(step)
        if lost := self.records.steps_without_metrics(self.schedule.first + 1, step):
            logger.warning(
                f"metrics.jsonl has lost the rows of {len(lost)} step(s), the first being step "
                f"{lost[0]}; training is not affected"
            )
        self.records.forget_from(step + 1)

    async def _after_step(self, step: int, metrics: Metrics) -> None:
        guards, feed = self.guards, self.feed
        metrics["time/step"] = sum(self._times.values())
        metrics |= self.meters.read(metrics)
        guards.after_sync(metrics, step)
        algorithm, skipped = self.algorithm.state_dict(), list(guards.skipped_steps)
        self._unsaved = RunState(step, feed.taken, algorithm, feed.task_count, skipped)
        self.restarts.reached(step)
        try:
            guards.after_step(metrics, step)
            if self.evaluation and self.schedule.evaluates(step):
                metrics |= await self._evaluate(step, self.evaluation)
        finally:
            self._log(step, metrics := metrics | self._times)
        if self.schedule.saves(step):
            with self._timeline.span("save"):
                await self._begin_save()
        self.records.add_timeline(step, self._timeline)
        if self.on_step:
            await self.on_step(step, metrics)

    async def _evaluate(self, step: int, evaluation: Evaluator) -> Metrics:
        with self._phase("eval"):
            groups = await unless_stopped(evaluation.run(step), self.stop)
        self.records.add_episodes(step, episodes_of(groups), evaluation=True)
        self.guards.check_failures(episodes_of(groups), f"the evaluation at step {step}")
        metrics = evaluation.measure(groups, self.records.metrics())
        if self.best:
            await self._offer(self.best, step, metrics)
        return metrics

    async def _offer(self, best: Best, step: int, metrics: Metrics) -> None:
        """The starting model is no candidate, as the user has that already."""
        if not best.kept:
            best.check_metric(metrics)
        if step and best.is_beaten_by(metrics):
            with self._phase("best"):
                await best.keep(step, metrics, self.roles)

    async def _begin_save(self) -> None:
        if self._unsaved:
            await self._wait_for_save()  # if that one has failed, this step can still be saved
            state, self._unsaved = self._unsaved, None
            self.records.flush()
            await self.checkpoints.begin_save(state, self.roles)

    async def _save_at_last(self) -> None:
        try:
            await self._wait_for_save()
        except UserError as failure:
            if isinstance(failure, ProcessDiedError) or not self._unsaved:
                raise
            logger.warning(f"{failure}; saving the last step instead")
        await self._begin_save()
        await self._wait_for_save()

    async def _wait_for_save(self) -> None:
        self.progress.phase("save")
        await self.checkpoints.wait()

    def _log(self, step: int, metrics: Metrics) -> None:
        metrics, self._times = metrics | self._times, {}
        self.records.add_metrics(step, metrics)
        self.progress.step_done(step, metrics)

    @contextmanager
    def _phase(self, name: str) -> Iterator[None]:
        self.progress.phase(name)
        clock = asyncio.get_running_loop().time
        started = clock()
        with self._timeline.span(name):
            yield
        self._times[f"time/{name}"] = clock() - started


async def unless_stopped(work: Awaitable[_Result], stop: asyncio.Event) -> _Result:
    """For work that can be dropped and done again."""
    working, stopping = asyncio.ensure_future(work), asyncio.create_task(stop.wait())
    try:
        await asyncio.wait([working, stopping], return_when=asyncio.FIRST_COMPLETED)
        if stop.is_set():
            raise StoppedError
        return working.result()
    finally:
        working.cancel()
        stopping.cancel()
