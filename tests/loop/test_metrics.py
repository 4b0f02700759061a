from agentic_rl.core.episode import Group
from agentic_rl.loop.metrics import evaluation_metrics, rollout_metrics
from tests.support.episodes import episode, failed, turn


def test_failures_are_counted_and_left_out_of_the_means():
    forked = episode(turn([1], [2]), turn([3], [4, 5], finish="length"), reward=0.0)
    groups = [
        Group([episode(metrics={"calls": 3}), forked]),
        Group([episode(reward=0.5), failed()]),
    ]
    expected = {
        "reward/mean": 0.5,
        "episodes/total": 4,
        "episodes/failed": 1,
        "episodes/failed/ValueError": 1,
        "episodes/truncated": 1,
        "episodes/forked": 1,
        "groups/without_signal": 1,
        "tokens/sampled": 5,
        "agent/calls": 3,
    }
    metrics = rollout_metrics(groups)
    assert {key: metrics[key] for key in expected} == expected


def test_rounding_is_no_signal():
    group = Group([episode(reward=0.1 + 0.2), episode(reward=0.3)])
    assert rollout_metrics([group])["groups/without_signal"] == 1


def test_reward_parts_add_up_to_the_mean():
    parts = [{"correct": 1.0}, {"format": -0.5}]
    episodes = [episode(reward=sum(own.values()), reward_parts=own) for own in parts]
    metrics = rollout_metrics([Group([*episodes, failed()])])
    assert (metrics["reward/parts/correct"], metrics["reward/parts/format"]) == (0.5, -0.25)


def test_a_failed_held_out_episode_is_a_miss():
    def held_out(*rewards, earlier=()):
        made = [
            failed() if r is None else episode(reward=r, reward_parts={"a": r}) for r in rewards
        ]
        return evaluation_metrics([Group([each]) for each in made], earlier)

    keys = ("eval/reward", "eval/parts/a", "eval/graded_reward", "eval/failed/ValueError")
    assert [held_out(1, None)[key] for key in keys] == [0.5, 0.5, 1, 1]
    assert [held_out(2, -4, None)[key] for key in keys] == [-2, -2, -1, 1]
    assert held_out(0, None, earlier=[{}, held_out(0, -1)])["eval/reward"] == -0.5
    assert (held_out(None)["eval/reward"], "eval/graded_reward" in held_out(None)) == (0, False)
