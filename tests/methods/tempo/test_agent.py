import asyncio
from dataclasses import asdict

from agentic_rl.agent_runners import load_agent
from agentic_rl.agents.function import FunctionRunner
from agentic_rl.core.loop import GroupRequest
from agentic_rl.methods.tempo.agent import Order
from tests.support import reference
from tests.support.jobs import REPOSITORY
from tests.support.scripted import SETTINGS, scripted_policy


def play(door, *replies, **order):
    policy = scripted_policy(*replies, context_tokens=2048)
    runner = FunctionRunner(
        load_agent(f"{REPOSITORY}/examples/tempo/agent.py:solve"), policy, 60, 1
    )
    task = {"door": door, "tempo": asdict(Order(2, 3, 64, 1.0, **order))}
    episode = asyncio.run(runner.episode(GroupRequest(0, task, 1, SETTINGS, 0), 0))
    assert not episode.failure, episode.failure.detail
    return (
        episode,
        episode.notes["tempo"],
        [policy.codec.decode(r.prompt_ids) for r in policy.sampler.requests],
    )


def test_a_segment_is_valued_at_its_end_and_goes_on_from_the_very_same_ids():
    values = ["<value>0.1</value>", "<value>0</value><value>7</value>", "hm", "<value>.5</value>"]
    first, report, prompts = play(3, "right", "right", *values)
    assert (first.reward, len(first.turns)) == (0.75, 3)  # the values at the end are not trained
    assert [(v["turn"], v["value"]) for v in report["verdicts"]] == [(2, 0.1)]
    assert ["3 times right" in prompt for prompt in prompts] == [False] * 2 + [True] * 4
    assert ["1 steps" in prompt for prompt in prompts[2:]] == [False, True, True, True]

    second, report, _ = play(3, "right", "<value>1</value>", state=report["end"])
    before = reference.prompt_of(first.turns, 1) + first.turns[1].sampled_ids
    assert second.turns[0].context_ids[: len(before)] == before
    assert (second.reward, report["end"]) == (1, None)


def test_running_out_of_turns_is_worth_nothing():
    episode, report, _ = play(1, "left", "left", "<value>1</value>")
    assert (episode.reward, report["end"]) == (0, None)


def test_warm_up_judges_each_boundary_of_a_whole_game():
    _, report, _ = play(3, *["right"] * 3, *["<value>0.3</value>"] * 4, warm_up_answers=2)
    found = [(v["boundary"], v["outcome"]) for v in report["verdicts"]]
    assert found == [(1, 1), (1, 1), (3, 1), (3, 1)]
