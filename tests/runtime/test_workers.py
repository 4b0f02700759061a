import os
from unittest import mock

from agentic_rl.rewards.judge import Judge
from agentic_rl.runtime.workers import share_of_cores, worker_variables


def in_each_worker(count, on_node, find):
    found = []
    for number in range(count):
        with mock.patch.dict(os.environ, worker_variables(number, count, on_node)):
            found.append(find())
    return found


def test_a_judges_limit_is_for_all_the_workers_together():
    def limit():
        judge = Judge("m", "rubric", base_url="http://127.0.0.1:1/v1", max_concurrency=8)
        return judge._settings.limits.max_concurrency

    assert (limit(), in_each_worker(3, 1, limit)) == (8, [3, 3, 2])
    assert in_each_worker(9, 1, limit) == [1] * 9


def test_a_nodes_workers_divide_its_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    assert (share_of_cores(), in_each_worker(8, 4, share_of_cores)) == (16, [4] * 8)
