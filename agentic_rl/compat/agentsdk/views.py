"""Rows as AgentSDK's plugins expect to see them."""

from collections.abc import Sequence
from typing import Literal

from agentic_rl.core.episode import Task
from agentic_rl.data.store import derived, place_of
from agentic_rl.errors import UserError

View = Literal["unchanged", "strings", "verl"]


def viewed(tasks: Sequence[Task], view: View, source: str) -> Sequence[Task]:
    if view == "unchanged":
        return tasks
    if view == "strings":
        rows = (task | {key: str(value) for key, value in task.items()} for task in tasks)
    else:
        rows = (_from_verl(task, place_of(tasks, n, source)) for n, task in enumerate(tasks))
    return derived(tasks, rows, source)


def _from_verl(task: Task, place: str) -> Task:
    found = {}
    for column, key in (("extra_info", "question"), ("reward_model", "ground_truth")):
        if not isinstance(task.get(column), dict) or key not in task[column]:
            raise UserError(f"{place} has no {column}.{key}, which data.view: verl needs")
        found[key] = task[column][key]
    return task | found
