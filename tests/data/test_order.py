import pytest
from hypothesis import given
from hypothesis import strategies as st

from agentic_rl.data.order import TaskOrder

TASKS = list(range(20))


def epoch(seed, number):
    order = TaskOrder(TASKS, seed)
    return [order[20 * number + index] for index in range(20)]


def test_each_epoch_is_a_new_repeatable_shuffle():
    assert sorted(epoch(0, 0)) == sorted(epoch(0, 1)) == TASKS
    assert epoch(0, 1) == epoch(0, 1) != epoch(0, 0) != epoch(1, 0)


def test_no_seed_keeps_the_order_of_the_file():
    assert epoch(None, 3) == TASKS


@pytest.mark.parametrize("seed", [None, 0])
@given(st.integers(1, 6), st.lists(st.tuples(st.integers(1, 14), st.integers(1, 4)), max_size=3))
def test_appending_keeps_the_past_and_each_epoch_meets_every_task_once(seed, count, additions):
    order, position, appended = TaskOrder(TASKS[:count], seed), 0, []
    for met, added in additions:
        position += met
        past = [order[at] for at in range(position)]
        appended.append((position, count))
        count += added
        order = TaskOrder(TASKS[:count], seed, appended)
        assert [order[at] for at in range(position)] == past
    epochs = list(order.epochs(position + 2 * count))
    assert [epoch.number for epoch in epochs] == list(range(len(epochs)))
    for epoch in epochs:
        assert sorted(order[epoch.start + at] for at in range(epoch.size)) == TASKS[: epoch.size]
    assert next(epoch for epoch in epochs if epoch.start + epoch.size > position).size == count


def test_appended_tasks_are_mixed_into_the_rest_of_the_epoch():
    order = TaskOrder(TASKS, 0, [(2, 10)])
    assert max(order[at] for at in range(2, 10)) >= 10
