import asyncio

import pytest
import torch

from agentic_rl import BaseEngineWrapper, Trajectory
from agentic_rl.agents.config import AgentConfig
from agentic_rl.compat.agentsdk.runner import PluginRunner
from agentic_rl.compat.agentsdk.shares import split
from agentic_rl.core.loop import GroupRequest
from tests.support.scripted import END, SETTINGS, rollout_config, scripted_policy


def run(tasks, workers, check=lambda tasks: None):
    """Returns the sampler's requests for each member, by its id."""
    policy, requests, owners = scripted_policy([70, END]), {}, {}

    class Plugin(BaseEngineWrapper):
        def generate_agent_trajectories_async(self, tasks):
            check(tasks)
            for task in tasks:
                for more in ("", " Sure?"):
                    dict(self.completions[0]({"prompt": task["question"] + more}))
                requests[task["id"]] = policy.sampler.requests[-2:]
            return [Trajectory(*[torch.tensor([1])] * 3, t["id"], t["id"]) for t in tasks]

    batch = [GroupRequest(n, task, 2, SETTINGS, seed=100 + n) for n, task in enumerate(tasks)]
    shares = split(batch, workers, lambda name, own: owners.setdefault(name, own) == own)
    assert len(shares) == workers
    for share in shares:
        runner = PluginRunner(Plugin, policy, AgentConfig(path=""), rollout_config(group_size=2))
        for n, group in zip(share, asyncio.run(runner.run([*share.values()])), strict=True):
            if failure := group.episodes[0].failure:
                return failure
            assert [(e.group, e.reward) for e in group.episodes] == [(n, 2 * n), (n, 2 * n + 1)]
    return requests


def seeds(requests):
    return {id: [request.seed for request in own] for id, own in requests.items()}


@pytest.mark.parametrize("workers", [2, 3])
def test_shares_draw_what_one_worker_does_though_a_task_comes_twice(workers):
    tasks = [{"question": f"{name}?"} for name in "abbcd"]
    shared = run(tasks, workers)
    assert seeds(shared) == seeds(run(tasks, 1))
    assert len({request.group for own in shared.values() for request in own}) == 4


@pytest.mark.parametrize("secrets", ["abcd", "aaaa"])
def test_tasks_that_open_alike_draw_apart_in_every_share(secrets):
    drawn = seeds(run([{"question": "Guess.", "secret": secret} for secret in secrets], 4))
    assert len({seed for own in drawn.values() for seed in own}) == 16


def test_a_plugin_that_needs_the_whole_batch_is_told_how_to_get_it():
    tasks = [{"question": name} for name in "ab"]
    failure = run(tasks, 2, lambda own: [own[task["id"]] for task in own])
    assert (failure.cause, "set rollout.workers to 1" in failure.detail) == ("IndexError", True)
