import random
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from agentic_rl.batching.forest import build_forest
from agentic_rl.batching.rows import to_batch
from agentic_rl.batching.shares import split_for_dp
from agentic_rl.core.parallelism import Parallelism
from tests.support.episodes import random_groups
from tests.support.workloads import QWEN_7B, Workload, sizing

seeds = st.integers(0, 2**32)
LONG = {
    "8k prompt": lambda: Workload().group(8000, [500] * 8),
    "20k prompt": lambda: Workload().group(20000, [500] * 8),
    "50 turns": lambda: Workload().thinking_agent(50, kept=640, thought=460),
    "200 turns": lambda: Workload().thinking_agent(200, kept=220, thought=40),
}


def random_batch(seed):
    return to_batch([e for group in random_groups(random.Random(seed)) for e in group.episodes])


def forests(share, min_shared=1):
    return [build_forest(batch.rows, min_shared) for batch in share.micro_batches()]


def planned(workload, trains=True, **changes):
    """Each micro-batch's tokens, and whether they are recomputed."""
    [share] = split_for_dp(workload.batch(), sizing(**changes), trains=trains)
    return [len(forest.tokens) for forest in forests(share)], share.recompute


def contexts(forest):
    """For each token of the forest, the ids that it attends to."""
    seen, path = [], []
    for token, position in zip(forest.tokens.tolist(), forest.positions.tolist(), strict=True):
        seen.append(path := [*path[:position], token])
    return seen


@given(seeds, st.integers(1, 400), st.sampled_from([None, 1, 16]), st.integers(1, 5))
def test_every_action_is_predicted_once_from_its_own_context(seed, budget, min_shared, ranks):
    batch, found = random_batch(seed), []
    expected = [row.tokens[: at + 1].tolist() for row in batch.rows for at in row.actions]
    options = {"budget": budget, "is_users_budget": True, "min_shared": min_shared}
    options["is_in_lockstep"] = seed % 2
    for share in split_for_dp(batch, sizing(Parallelism(data=ranks), **options), trains=True):
        own = []
        for forest in forests(share, min_shared):
            seen, pairs = contexts(forest), torch.stack([forest.predictors, forest.targets], 1)
            own += [[*seen[at], target] for at, target in pairs.tolist()]
        found += zip(share.column_index.tolist(), own, strict=True)
        turns = torch.cat([micro_batch.columns.turn for micro_batch in share.micro_batches()])
        assert turns.tolist() == batch.columns.turn[share.column_index].tolist()
    assert sorted(found) == list(enumerate(expected))


@given(seeds)
def test_no_token_is_computed_twice(seed):
    [share] = split_for_dp(random_batch(seed), sizing(), trains=True)
    [forest] = forests(share)
    seen = list(map(tuple, contexts(forest)))
    assert len(seen) == len(set(seen))


def test_cuts_fall_between_groups_when_they_can():
    two_groups = Workload().group(30, [11] * 4).group(30, [11] * 4)
    assert planned(two_groups, budget=125) == ([70, 70], False)


def test_a_short_prefix_does_not_make_a_micro_batch_outgrow_its_budget():
    assert planned(Workload().group(50, [1001] * 8), budget=2100) == ([2050] * 4, False)


@pytest.mark.parametrize("is_users_budget", [False, True])
@pytest.mark.parametrize("name", LONG)
def test_rows_above_the_budget_share_their_prefix(name, is_users_budget):
    workload = LONG[name]()
    whole, _ = planned(workload, budget=10**6)
    assert planned(workload, budget=1618, is_users_budget=is_users_budget) == (whole, False)


def test_it_recomputes_only_when_that_is_needed_or_cheaper():
    def plan(capacity, **changes):
        memory = {"capacity": capacity, "recomputed_capacity": 10 * capacity}
        return planned(LONG["8k prompt"](), cost=QWEN_7B, **memory, **changes)

    assert plan(12000) == ([11992], False)
    assert plan(10000) == ([11992], True)  # or the prompt would be computed twice
    assert plan(8000) == ([11992], True)  # or no row would fit
    assert plan(8000, trains=False) == ([11992], False)
    assert plan(10000, recompute=False) == ([9996, 9996], False)
    assert plan(12000, recompute=True) == ([11992], True)


def test_no_micro_batch_outgrows_the_memory():
    thinker = Workload().thinking_agent(50, kept=640, thought=4000)
    lengths, recompute = planned(thinker, capacity=8000, recomputed_capacity=80000)
    assert recompute
    assert max(lengths) <= 80000
    assert sum(lengths) < 1.3 * 50 * 4640


def test_a_small_budget_keeps_the_memory_of_two_rows():
    wide, small = Workload().group(2000, [501] * 32), {"budget": 1000, "is_users_budget": True}
    assert max(planned(wide, recompute=False, **small)[0]) == 2 * 2500
    lengths, recompute = planned(wide, **small)
    assert recompute
    assert sum(lengths) < 1.15 * (2000 + 32 * 500)


@pytest.mark.parametrize("recompute", [None, True])
def test_a_small_budget_saves_memory_under_recomputation_too(recompute):
    thinker = Workload().thinking_agent(50, kept=640, thought=1400)
    memory = {"capacity": 12288, "recomputed_capacity": 98304, "recompute": recompute}
    assert max(planned(thinker, **memory)[0]) > 90000
    assert max(planned(thinker, budget=4096, is_users_budget=True, **memory)[0]) <= 2 * 33400


def test_a_budget_above_the_memory_turns_recomputation_on():
    rows, large = Workload().group(1, [1200] * 30), {"budget": 32768, "is_users_budget": True}
    assert planned(rows, capacity=12288, **large)[1]
    assert not planned(rows, capacity=40000, **large)[1]


def test_a_teachers_longer_rows_fit_the_budget_too():
    plain, hinted = Workload(), Workload()
    for _ in range(64):
        plain.group(200, [56])
        hinted.group(4200, [56])
    batch = replace(plain.batch(), teacher_rows=hinted.batch().rows)
    [share] = split_for_dp(batch, sizing(), trains=True)
    assert max(len(build_forest(b.teacher_rows, 1).tokens) for b in share.micro_batches()) <= 16384
    assert (share.batch_work.tokens, share.teachers_work.tokens) == (64 * 255, 64 * 4255)


def test_padded_rows_go_with_those_of_like_length():
    rows = Workload().group(1, [100, 10, 90, 11, 12]).batch()
    [share] = split_for_dp(rows, sizing(is_padded=True, min_shared=None, budget=200), trains=True)
    lengths = [sorted(row.inputs.length for row in part.rows) for part in share.micro_batches()]
    assert lengths == [[90, 100], [10, 11, 12]]
