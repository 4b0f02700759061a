"""Drawing an environment's held-out tasks, and then training tasks that differ from them all."""

import asyncio
from collections.abc import AsyncIterator, Container
from contextlib import aclosing
from functools import lru_cache

from agentic_rl.core.episode import Task
from agentic_rl.data.store import TaskStore
from agentic_rl.errors import UserError
from agentic_rl.hubs.config import HELD_OUT, TRAIN, HubConfig
from agentic_rl.hubs.environment import Environment
from agentic_rl.hubs.program import HubError
from agentic_rl.hubs.registry import opened

IS_HELD_OUT = "hub_held_out"  # a column
_OF_AN_ENDLESS = 1000  # training tasks, for `auto`
_MOST_REPEATS = 300  # in a row, after which an endless environment has no more to give


def hub_tasks(config: HubConfig, source: str) -> TaskStore:
    """`source` is `TRAIN` or `HELD_OUT`."""
    if not config.name:
        raise UserError(f"the tasks {source} need hub.name")
    if not (tasks := _drawn(config.model_dump_json())[source]):
        raise UserError(f"hub.eval_tasks is 0, so there are no tasks in {source}")
    return tasks


@lru_cache(maxsize=1)
def _drawn(keys: str) -> dict[str, TaskStore]:
    config = HubConfig.model_validate_json(keys)
    try:
        return asyncio.run(_draw(config))
    except HubError as error:
        raise UserError(f"hub.env: {config.env} failed to give its tasks: {error}") from error


async def _draw(config: HubConfig) -> dict[str, TaskStore]:
    """The held-out tasks come first, so that more training tasks only add to the end."""
    held_out: dict[str, Task] = {}
    stores = {TRAIN: TaskStore(), HELD_OUT: TaskStore()}
    async with opened(config) as (own, other):
        async for key, task in _new_tasks(other, held_out, config.eval_tasks):
            held_out[key] = task | {IS_HELD_OUT: True}
        if len(held_out) < config.eval_tasks:
            raise UserError(_too_few("eval_tasks", config, len(held_out), "distinct task(s)"))
        count = _OF_AN_ENDLESS if own.is_endless else None
        count = count if config.train_tasks == "auto" else config.train_tasks
        train = [task async for _, task in _new_tasks(own, held_out, count)]
    if not train:
        raise UserError(
            f"hub.env: {config.env} has no task left for training beside the "
            f"{len(held_out)} held out; lower hub.eval_tasks, which may be 0"
        )
    if count and len(train) < count:
        raise UserError(_too_few("train_tasks", config, len(train), "task(s) for training"))
    for source, tasks in ((TRAIN, train), (HELD_OUT, list(held_out.values()))):
        stores[source].add(enumerate(tasks, start=1), source, "task")
    return stores


async def _new_tasks(
    environment: Environment, taken: Container[str], count: int | None
) -> AsyncIterator[tuple[str, Task]]:
    if count == 0:
        return
    given = repeats = 0
    most_repeats = _MOST_REPEATS + 2 * environment.config.eval_tasks  # those are met again first
    async with aclosing(environment.tasks()) as tasks:
        async for key, task in tasks:
            repeats = repeats + 1 if key in taken else 0
            if not repeats:
                given += 1
                yield key, task
            if given == count or (environment.is_endless and repeats > most_repeats):
                return


def _too_few(key: str, config: HubConfig, found: int, what: str) -> str:
    return (
        f"hub.{key} is {getattr(config, key)}, but {config.env} gave only {found} {what}; "
        "lower it, or widen the environment with hub.options"
    )
