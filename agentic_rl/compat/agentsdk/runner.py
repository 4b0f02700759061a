"""Episodes from a `BaseEngineWrapper`, which takes a batch, or a share of one, at a time."""

import asyncio
import copy
import inspect
from collections import UserDict
from collections.abc import Callable, Coroutine, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from jinja2 import TemplateError

from agentic_rl.agents.config import AgentConfig
from agentic_rl.agents.dialogue import ContextFullError
from agentic_rl.agents.outcome import (
    failure_from,
    overflow_failure,
    sampler_failure,
    timeout_failure,
)
from agentic_rl.agents.policy import Policy
from agentic_rl.compat.agentsdk.api import BaseEngineWrapper, Trajectory
from agentic_rl.compat.agentsdk.completions import Completions, Response, sampling_params
from agentic_rl.compat.agentsdk.server import start_server
from agentic_rl.compat.agentsdk.shares import share_of, task_ids
from agentic_rl.compat.agentsdk.turns import TurnBuilder
from agentic_rl.core.episode import Episode, Failure, Group, Task, Turn
from agentic_rl.core.loop import GroupRequest
from agentic_rl.core.splicing import Splicer
from agentic_rl.samplers.config import RolloutConfig

_ONLY_A_SHARE = (
    "\nThe plugin had a share of the batch, and a task's id is its position in the whole. "
    "If it needs all of the batch, set rollout.workers to 1"
)


class PluginRunner:
    def __init__(
        self,
        plugin_class: type[BaseEngineWrapper],
        policy: Policy,
        agent: AgentConfig,
        rollout: RolloutConfig,
    ) -> None:
        self._policy = policy
        self._timeout_s = agent.timeout_s
        self._stepwise = agent.stepwise
        self._completions: Completions | None = None
        self._one_batch = asyncio.Lock()
        # All the plugin's code runs on this thread, where it may block or start its own loop.
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._plugin = self._thread.submit(self._create, plugin_class, agent, rollout).result()

    async def run(self, requests: list[GroupRequest]) -> list[Group]:
        members = [request for request in requests for _ in range(request.size)]
        async with self._one_batch:
            episodes = iter(await self._episodes(members, task_ids(requests)))
        return [Group([next(episodes) for _ in range(request.size)]) for request in requests]

    def _create(
        self, plugin_class: type[BaseEngineWrapper], agent: AgentConfig, rollout: RolloutConfig
    ) -> BaseEngineWrapper:
        context, codec = self._policy.context_tokens, self._policy.codec
        prompt = rollout.max_prompt_tokens or context - rollout.reply_tokens
        plugin = plugin_class(
            agent_name=agent.name,
            tokenizer=copy.deepcopy(codec.tokenizer),
            sampling_params=sampling_params(rollout.sampling)
            | {"model_name": codec.tokenizer.name_or_path},
            max_prompt_length=prompt,
            max_response_length=context - prompt,
            n_parallel_agents=rollout.group_size,
            max_steps=agent.max_steps,
            **agent.options,
        )
        plugin.completions = [self._complete]
        plugin._start_server = partial(start_server, self._complete, self._policy.template)
        vars(plugin).pop("server_addresses", None)  # as its constructor saw it
        plugin.initialize()
        return plugin

    def _complete(self, request: dict[str, Any]) -> Any:
        if self._completions is None:
            raise RuntimeError("completions work only inside generate_agent_trajectories_async")
        call = self._completions.complete(dict(request))
        return _blocking_or_awaitable(asyncio.run_coroutine_threadsafe(call, self._loop))

    async def _episodes(self, members: list[GroupRequest], ids: list[int]) -> list[Episode]:
        tasks = [copy.deepcopy(m.task) | {"id": id} for id, m in zip(ids, members, strict=True)]
        completions = Completions(self._policy, members, keep_prompts=self._stepwise)
        outcome = await self._within_timeout(tasks, completions)
        if isinstance(outcome, Failure) and share_of(members[0]).count > 1:
            outcome = replace(outcome, detail=outcome.detail + _ONLY_A_SHARE)
        if completions.outage:
            outcome = sampler_failure(completions.outage)
        if isinstance(outcome, Failure):
            return [Episode(member.task, member.id, [], failure=outcome) for member in members]
        builder = TurnBuilder(self._policy, completions, members[0].settings)
        build = builder.turns_of_steps if self._stepwise else builder.turns
        return [_episode(*pair, build) for pair in zip(members, outcome, strict=True)]

    async def _within_timeout(
        self, tasks: list[Task], completions: Completions
    ) -> list[Trajectory] | Failure:
        """The batch's trajectories. Time does not count while it waits for a call."""
        self._loop, self._completions = asyncio.get_running_loop(), completions
        attempt = asyncio.wrap_future(self._thread.submit(self._generate, tasks, completions))
        in_time = await completions.wait_for(attempt, self._timeout_s)
        self._completions = None
        return attempt.result() if in_time else timeout_failure(self._timeout_s)

    def _generate(self, tasks: list[Task], completions: Completions) -> list[Trajectory] | Failure:
        count = len(tasks)
        try:
            with completions.as_current():
                result = self._plugin.generate_agent_trajectories_async(tasks)
            return sorted(_checked(result, count), key=lambda trajectory: trajectory.idx)
        except (Exception, SystemExit) as error:
            return failure_from(error)


def _checked(result: Any, count: int) -> list[Trajectory]:
    method = "generate_agent_trajectories_async"
    if inspect.iscoroutine(result):
        result.close()
        raise TypeError(f"{method} must be a plain method, not `async def`")
    if not isinstance(result, list) or not all(isinstance(item, Trajectory) for item in result):
        raise TypeError(f"{method} must return a list of Trajectory, not {result!r:.80}")
    if len(result) != count:
        raise ValueError(f"{method} returned {len(result)} trajectories for {count} tasks")
    for trajectory in result:
        trajectory.validate()  # again: it may have been changed since it was built
    return result


def _episode(
    request: GroupRequest, trajectory: Trajectory, build: Callable[[Trajectory], Iterator[Turn]]
) -> Episode:
    turns, splicer, messages = [], Splicer(), list(trajectory.chat_completions)
    try:
        metrics = {k: _total(v) for k, v in trajectory.metrics.items() if v is not None}
        for turn in build(trajectory):
            turns.append(splicer.add(turn))
    except ContextFullError as error:
        failure = overflow_failure(failure_from(error)) if turns else failure_from(error)
        return Episode(
            request.task, request.id, turns, None, failure, messages, ran_out_of_context=True
        )
    except (TypeError, ValueError, TemplateError) as error:
        return Episode(request.task, request.id, [], failure=failure_from(error))
    reward = float(trajectory.trajectory_reward)
    return Episode(request.task, request.id, turns, reward, messages=messages, metrics=metrics)


def _total(metric: Any) -> float:
    """A metric as one number. rLLM's Step mode gives its times as lists, with one for each step."""
    return float(sum(metric) if isinstance(metric, list | tuple) else metric)


def _blocking_or_awaitable(future: Future[Response]) -> Any:
    """A response that suits both kinds of plugin: it can be read as it is, or awaited."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return _Finished(future)
    return _Pending(future)  # blocking now would make the loop's calls run one by one


class _Awaitable(Coroutine[Any, Any, Response]):
    """A full coroutine, because `asyncio.run` and `create_task` accept nothing less."""

    _future: Future[Response]

    @cached_property
    def _steps(self) -> Generator[Any, None, Response]:
        return asyncio.wrap_future(self._future).__await__()

    def __await__(self) -> Generator[Any, None, Response]:
        return self._steps

    def send(self, value: Any) -> Any:
        return self._steps.send(value)

    def throw(self, *error: Any) -> Any:
        return self._steps.throw(*error)

    def close(self) -> None:
        self._future.cancel()

    def __hash__(self) -> int:
        return id(self)  # asyncio.gather keeps its arguments in a dict


class _Finished(_Awaitable, Response):  # type: ignore[misc]
    def __init__(self, future: Future[Response]) -> None:
        super().__init__(future.result())
        self._future = future

    def __reduce__(self) -> tuple[type, tuple[Response]]:
        return dict, (dict(self),)  # copies and pickles leave the future behind


class _Pending(_Awaitable, UserDict[str, Any]):
    def __init__(self, future: Future[Response]) -> None:
        self._future = future

    @cached_property
    def data(self) -> Response:  # type: ignore[override]
        return self._future.result()
