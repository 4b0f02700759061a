"""Episodes from an `async (task, chat) -> reward` function, many at once on one event loop."""

import asyncio
import copy
import threading
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cached_property
from time import monotonic
from typing import Any

from agentic_rl.agents.chat import Chat
from agentic_rl.agents.crash_log import CrashLog
from agentic_rl.agents.dialogue import ChatModel
from agentic_rl.agents.episode_roles import EpisodeRoles, OtherModels
from agentic_rl.agents.outcome import (
    Grade,
    InvalidRewardError,
    by_role,
    checked_grade,
    failure_from,
    overflow_failure,
    sampler_failure,
    timeout_failure,
)
from agentic_rl.core.episode import Episode, Failure, Group, Task
from agentic_rl.core.loop import EpisodeId, GroupRequest
from agentic_rl.runtime.seeds import derive_seed
from agentic_rl.runtime.service_calls import LEAST_WAIT_S, MOST_WAIT_S, ServiceCalls

Agent = Callable[[Task, Chat], Awaitable[Any]]


class _ThreadEach(ThreadPoolExecutor):
    """A new daemon thread for each call.

    In a pool, a queued call would use up its episode's timeout, and a hung one would keep the
    process alive.
    """

    def submit(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()

        def run() -> None:
            try:
                future.set_result(call(*args, **kwargs))
            except BaseException as error:
                future.set_exception(error)

        future.set_running_or_notify_cancel()
        threading.Thread(target=run, daemon=True).start()
        return future


@dataclass
class Account:
    """How long an episode's tasks have held the loop."""

    episode: EpisodeId | None  # None once it has ended: a task that it left may serve others
    held_s: float = 0.0

    def close(self) -> None:
        self.episode = None


_ACCOUNT: ContextVar[Account] = ContextVar("account")


class SharedLoop:
    """Times each episode's use of the running loop, whose task factory and executor it sets."""

    def __init__(self, crash_log: CrashLog | None) -> None:
        self._crash_log = crash_log
        self._held_s = 0.0  # by all episodes together
        loop = asyncio.get_running_loop()
        loop.set_task_factory(self._make_task)
        loop.set_default_executor(_ThreadEach())

    def start(self, work: Coroutine[Any, Any, Any], account: Account) -> asyncio.Task[Any]:
        """Run `work` as a task. Its time, and that of the tasks it starts, goes on `account`."""
        token = _ACCOUNT.set(account)
        try:
            return asyncio.create_task(work)
        finally:
            _ACCOUNT.reset(token)

    def clock(self, account: Account) -> float:
        """Seconds that stand still while other episodes hold the loop."""
        return monotonic() - (self._held_s - account.held_s)

    def _make_task(self, loop: Any, work: Any, **options: Any) -> asyncio.Task[Any]:
        if account := _ACCOUNT.get(None):
            task = asyncio.Task(self._charged(work, account), loop=loop, **options)
            task.add_done_callback(lambda _: work.close())  # it may be cancelled before it starts
            return task
        return asyncio.Task(work, loop=loop, **options)

    async def _charged(self, work: Coroutine[Any, Any, Any], account: Account) -> Any:
        try:
            return await self._step_through(work, account)
        except SystemExit as error:  # out of a task, it would end the loop
            raise RuntimeError("a task of the agent's tried to exit") from error

    @types.coroutine
    def _step_through(
        self, work: Coroutine[Any, Any, Any], account: Account
    ) -> Generator[Any, Any, Any]:
        """`await work`, spelled out so that each stretch between two awaits can be timed."""
        resume: Any = work.send
        value = None
        while True:
            self._note_running(account.episode)
            started = monotonic()
            try:
                awaited = resume(value)
            except StopIteration as end:
                return end.value
            finally:
                held_s = monotonic() - started
                account.held_s += held_s
                self._held_s += held_s
                self._note_running(None)
            try:
                resume, value = work.send, (yield awaited)
            except BaseException as error:
                resume, value = work.throw, error

    def _note_running(self, episode: EpisodeId | None) -> None:
        if self._crash_log:
            self._crash_log.running(episode)


class FunctionRunner:
    """Runs a `solve(task, chat)` function for each episode of the groups that it is asked for."""

    def __init__(
        self,
        agent: Agent,
        policy: ChatModel,
        timeout_s: float,
        max_episodes: int,
        crash_log: CrashLog | None = None,
        others: OtherModels | None = None,
    ) -> None:
        self._agent = agent
        self._policy, self._others = policy, others or OtherModels()
        self._timeout_s = timeout_s
        self._vacancies = asyncio.Semaphore(max_episodes)
        self._crash_log = crash_log

    async def run(self, requests: list[GroupRequest]) -> list[Group]:
        groups = [
            [asyncio.create_task(self.episode(r, m)) for m in range(r.size)] for r in requests
        ]
        everyone = [attempt for group in groups for attempt in group]
        try:
            await asyncio.gather(*everyone)
        finally:
            for attempt in everyone:
                attempt.cancel()
        return [Group([attempt.result() for attempt in group]) for group in groups]

    @cached_property
    def _loop(self) -> SharedLoop:
        return SharedLoop(self._crash_log)

    async def episode(self, request: GroupRequest, member: int) -> Episode:
        if failure := request.failed_members.get(member):
            return Episode(request.task, request.id, [], failure=failure)
        id = request.episode_id(member)
        roles = EpisodeRoles(
            self._policy, self._others, derive_seed(request.seed, id.member), request.id
        )
        chat = Chat(
            roles.main,
            request.settings,
            evaluating=request.evaluation,
            step=request.step,
            roles=roles,
        )
        async with self._vacancies:  # outside the timeout: waiting for a place is not slowness
            outcome = await self._within_timeout(id, request.task, chat, roles.main.recording)
        return _recorded(request, roles, outcome)

    async def _within_timeout(
        self, episode: EpisodeId, task: Task, chat: Chat, calls: ServiceCalls
    ) -> Grade | Failure:
        """Run the agent. Time spent waiting for its `calls`, or for the loop, does not count."""
        account = Account(episode)
        deadline = self._loop.clock(account) + self._timeout_s
        with calls.as_current():
            attempt = self._loop.start(self._attempt(task, chat), account)
        try:
            while not attempt.done() and account.held_s <= self._timeout_s:
                if (left := deadline + calls.excused_s - self._loop.clock(account)) <= 0:
                    break
                await asyncio.wait([attempt], timeout=min(max(left, LEAST_WAIT_S), MOST_WAIT_S))
            in_time = attempt.done() and account.held_s <= self._timeout_s
            return attempt.result() if in_time else timeout_failure(self._timeout_s)
        finally:
            attempt.cancel()
            attempt.add_done_callback(lambda _: account.close())

    async def _attempt(self, task: Task, chat: Chat) -> Grade | Failure:
        try:
            # A copy, so that an agent that edits its task does not disturb the group's others.
            return checked_grade(await self._agent(copy.deepcopy(task), chat))
        except BaseException as error:  # even `sys.exit` ends only this episode
            return failure_from(error)


def _recorded(request: GroupRequest, roles: EpisodeRoles, outcome: Grade | Failure) -> Episode:
    turns, recordings = roles.turns(), roles.recordings.values()
    errors = filter(None, (own.sampler_error or own.outage for own in recordings))
    if failures := list(map(sampler_failure, errors)):  # each, as any may have to stop the run
        outcome = failures[0]
    elif turns and roles.full and isinstance(outcome, Failure):
        outcome, turns = overflow_failure(outcome), roles.blamed(turns)
    elif not turns and isinstance(outcome, Grade):
        outcome = Failure("no_model_call", "the agent returned without a reply from the model")
    elif isinstance(outcome, Grade):
        try:
            outcome = by_role(outcome, turns, roles.named)
        except InvalidRewardError as error:
            outcome = failure_from(error)
    return Episode(
        task=request.task,
        group=request.id,
        turns=turns,
        reward=outcome.reward if isinstance(outcome, Grade) else None,
        reward_parts=outcome.parts if isinstance(outcome, Grade) else {},
        role_rewards=dict(outcome.roles) if isinstance(outcome, Grade) else {},
        failure=outcome if isinstance(outcome, Failure) else None,
        messages=roles.messages(turns),
        metrics=roles.counts(),
        notes=roles.main.recording.notes,
        ran_out_of_context=any(own.ran_out_of_context for own in recordings),
    )
