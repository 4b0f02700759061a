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
