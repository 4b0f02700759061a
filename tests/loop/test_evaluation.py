import asyncio
from collections import Counter

from agentic_rl.agents.function import FunctionRunner
from agentic_rl.core.episode import Episode, Failure, Group
from agentic_rl.loop.evaluation import evaluation_requests, run_held_out
from tests.support.scripted import rollout_config, scripted_policy


def test_a_failed_episode_is_tried_once_more_with_its_seed_but_an_overflow_is_not():
    tries, policy = Counter(), scripted_policy()

    async def agent(task, chat):
        kind = task["kind"]
        tries[kind] += 1
        is_second = tries[kind] == 2
        await chat.complete([{"role": "user", "content": kind}])
        if kind == "long":
            await chat.complete([{"role": "user", "content": "x" * 999}])
        if kind in ("broken", "long") or (kind == "flaky" and is_second):
            raise KeyError
        return chat.evaluating

    tasks = [{"kind": kind} for kind in ("sound", "flaky", "broken", "long")]
    runner = FunctionRunner(agent, policy, 30, 8)
    requests = evaluation_requests(tasks, rollout_config(eval_samples=2), 0)
    groups = asyncio.run(run_held_out(requests, runner.run))
    outcomes = [[e.failure.cause if e.failure else e.reward for e in g.episodes] for g in groups]
    assert outcomes == [[1, 1], [1, 1], ["KeyError"] * 2, ["context_overflow"] * 2]
    assert tries == {"sound": 2, "flaky": 3, "broken": 4, "long": 2}
    first, second, again = (r.seed for r in policy.sampler.requests if r.group == 1)
    assert first != second == again


def test_a_group_that_is_graded_as_a_whole_runs_again_as_a_whole():
    asked = []

    async def run(requests):
        asked.append([(request.id, request.size) for request in requests])
        failed = Episode({}, 0, [], failure=Failure("outage", ""))
        groups = [[Episode({}, r.id, [], float(len(asked)))] * r.size for r in requests]
        return list(map(Group, groups if asked[1:] else [groups[0], [groups[1][0], failed]]))

    requests = evaluation_requests([{}, {}], rollout_config(eval_samples=2), 0)
    groups = asyncio.run(run_held_out(requests, run, grades_groups=True))
    assert asked[1:] == [[(1, 2)]]
    assert [group.rewards for group in groups] == [[1, 1], [2, 2]]
