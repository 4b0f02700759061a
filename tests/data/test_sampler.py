from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentic_rl.data.config import DataConfig, SetSpec
from agentic_rl.data.order import TaskMix
from agentic_rl.data.sampler import TaskDraws
from agentic_rl.data.sets import TaskSets
from agentic_rl.errors import UserError
from tests.support.jobs import task_draws


def sets(sizes, weights):
    specs = (SetSpec(str(n), str(n), weight) for n, weight in enumerate(weights))
    return TaskSets([(spec, [{}] * size) for spec, size in zip(specs, sizes, strict=True)])


def drawn(draws, count, solved=()):
    found = []
    for _ in range(count):
        draws.next()
        draws.observe(draw := draws.take(), [1.0, float(draw.task in solved)])
        found.append(draw.task)
    return found


@given(st.lists(st.floats(0.01, 100), min_size=2, max_size=5), st.sampled_from([0, 10**7]))
def test_a_mix_keeps_its_shares_and_goes_through_each_set_in_whole_passes(weights, first):
    tasks = sets([3] * len(weights), weights)
    mix = TaskMix(tasks, weights, shuffle_seed=0)
    indices = [mix.index(first + position) for position in range(40)]
    for number, weight in enumerate(weights):
        own = [index for index in indices if tasks.set_of(index) == number]
        assert abs(len(own) - 40 * weight / sum(weights)) < len(weights)
        counts = [own.count(3 * number + row) for row in range(3)]
        assert max(counts) - min(counts) <= (2 if first else 1)


def test_a_set_keeps_its_share_when_most_of_it_is_too_long():
    tasks = sets([10, 10], [1, 1])
    found = drawn(TaskDraws(tasks, DataConfig(train="t"), 0, too_long=range(8)), 200)
    assert min(found) == 8
    assert Counter(map(tasks.set_of, found))[0] == pytest.approx(100, abs=3)


def test_a_solved_task_sits_out_some_passes():
    draws = task_draws([{}] * 3, skip_solved=2)
    assert drawn(draws, 10, solved={1}) == [0, 1, 2, 0, 2, 0, 2, 0, 1, 2]
    assert drawn(task_draws([{}] * 2, skip_solved=50), 4, solved={0, 1}) == [0, 1, 0, 1]


def test_tasks_that_were_chosen_ahead_are_not_chosen_again():
    def step(draws):
        while draws._given < 3:
            draws.next()
        draws.observe(draw := draws.take(), [float(draw.position % 3 > 0)])
        return draw

    unbroken = task_draws([{}] * 5, skip_solved=1)
    for _ in range(12):
        resumed = task_draws([{}] * 5, skip_solved=1)
        resumed.state = unbroken.state
        assert step(resumed) == step(unbroken)
        assert resumed.state == unbroken.state


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("choose(self, proposed): return None", "chose no task that fits in 10 passes"),
        ("choose(self, proposed): return -1", "an index below 3, not -1"),
        ("choose(self, proposed): return True", "an index below 3, not True"),
        ("state_dict(self): return {'seen': {1}}", "must give JSON values"),
    ],
)
def test_a_users_faulty_sampler(tmp_path, method, message):
    source = f"from agentic_rl import TaskSampler\nclass Own(TaskSampler):\n    def {method}\n"
    (tmp_path / "own.py").write_text(source)
    draws = task_draws([{}] * 3, sampler=f"{tmp_path}/own.py:Own")
    with pytest.raises(UserError, match=message):
        _ = draws.next(), draws.state
