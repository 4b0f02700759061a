"""This process's place among a run's rollout workers, which divide limits that are the run's."""

import os

_NUMBER, _COUNT, _ON_NODE = "AGENTIC_RL_WORKER", "AGENTIC_RL_WORKERS", "AGENTIC_RL_NODE_WORKERS"


def worker_variables(number: int, count: int, on_node: int) -> dict[str, str]:
    return {_NUMBER: str(number), _COUNT: str(count), _ON_NODE: str(on_node)}


def share_of_run(limit: int) -> int:
    """This worker's part of a limit for the whole run. Any other process has all of it."""
    each, left = divmod(limit, int(os.environ.get(_COUNT, 1)))
    return max(1, each + (int(os.environ.get(_NUMBER, 0)) < left))


def share_of_cores() -> int:
    return max(1, len(os.sched_getaffinity(0)) // int(os.environ.get(_ON_NODE, 1)))
