from agentic_rl.core.episode import OVERFLOW, Group, grade_overflows
from tests.support.episodes import episode, failed


def group(*rewards):
    """None overflowed, and a string is the cause of another failure."""
    return Group(
        [failed(r or OVERFLOW) if r is None or isinstance(r, str) else graded(r) for r in rewards]
    )


def graded(reward):
    return episode(reward=reward, reward_parts={"all": reward})


def rewards(*groups):
    return [[e.reward for e in each.episodes] for each in grade_overflows(list(groups))]


def test_an_overflow_gets_its_groups_lowest_reward_and_an_outage_none():
    assert rewards(group(3, None, 2, "timeout"), group(-1)) == [[3, 2, 2, None], [-1]]
    [[_, lost]] = (each.episodes for each in grade_overflows([group(2, None)]))
    assert (lost.overflowed, lost.failure, lost.reward_parts) == (True, None, {"all": 2})


def test_a_group_that_only_overflowed_gets_0_or_the_steps_lowest():
    assert rewards(group(None, None), group(5)) == [[0, 0], [5]]
    assert rewards(group(None, "timeout"), group(-4, 1)) == [[-4, None], [-4, 1]]
