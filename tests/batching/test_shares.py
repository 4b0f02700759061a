import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch

from agentic_rl.batching.forest import build_forest
from agentic_rl.batching.rows import to_batch
from agentic_rl.batching.shares import SharePass, split_for_dp
from agentic_rl.batching.sorted_rows import SortedRows
from agentic_rl.core.model import ValueOutputs
from agentic_rl.core.parallelism import Parallelism
from agentic_rl.core.routes import Routes
from tests.support.episodes import episode, turn
from tests.support.workloads import QWEN_7B, Workload, sizing


def dealt(workload, ranks, **changes):
    return split_for_dp(workload.batch(), sizing(Parallelism(data=ranks), **changes), trains=True)


def costs(shares):
    """[ranks, micro-batches], counted on the forests themselves."""

    def cost(rows):
        forest = build_forest(rows, 16)
        tokens, pairs = len(forest.tokens), int((forest.positions + 1).sum())
        return np.dot(QWEN_7B, [tokens, pairs, len(forest.targets)])

    return np.array([[cost(part.rows) for part in share.micro_batches()] for share in shares])


def tokens(shares):
    return [[len(build_forest(b.rows, 1).tokens) for b in s.micro_batches()] for s in shares]


def long_tailed(seed, group_size, longest=65000):
    """512 rows with a median of 16k tokens, of which some tasks draw longer ones than others."""
    workload = Workload(system=200, seed=seed)
    for _ in range(512 // group_size):
        lengths = 16000 * workload.random.lognormal(workload.random.normal(0, 0.5), 0.5, group_size)
        workload.group(500, lengths.clip(100, longest).astype(int))
    return workload


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "group_size"), [(32, 1), (32, 8), (8, 8)])
def test_ranks_are_balanced_by_cost(ranks, group_size):
    table = costs(dealt(long_tailed(1, group_size), ranks, cost=QWEN_7B))
    assert table.sum(1).max() <= 1.1 * table.sum() / ranks


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [8, 32])
def test_ranks_in_lockstep_get_like_micro_batches(ranks):
    table = costs(dealt(long_tailed(0, 8, 32000), ranks, cost=QWEN_7B, is_in_lockstep=True))
    assert table.max(0).sum() <= 1.1 * table.sum() / ranks


def test_a_long_prompt_is_not_repeated_just_to_occupy_idle_ranks():
    shares = dealt(Workload().group(20000, [501] * 8).group(8000, [501] * 8), 8)
    assert sorted(tokens(shares))[-3:] == [[1], [12000], [24000]]


def test_long_replies_under_a_system_prompt_occupy_every_rank():
    assert tokens(dealt(Workload(system=4000).group(0, [8001] * 8), 8)) == [[12000]] * 8


def test_a_rank_is_sent_only_its_share_and_each_prefix_once():
    workload = Workload()
    for _ in range(16):
        workload.thinking_agent(50, kept=640, thought=60)
    sent = {n: max(len(pickle.dumps(share)) for share in dealt(workload, n)) for n in (1, 16)}
    assert sent[16] < 1.1 * sent[1] / 16
    assert sent[16] < 50 * (4 * 700 + 60 * 60)  # 4 bytes a token, and 60 an action


def test_a_regrouping_knows_the_size_of_each_forest():
    workload = Workload(system=10).group(30, [5, 9, 7]).thinking_agent(9, kept=8, thought=3)
    batch = workload.group(3, [4] * 5).group(40, [6] * 4).batch()
    rows, owners = SortedRows.of(batch, 16), workload.random.integers(3, size=len(batch.rows))
    parts = [[batch.rows[n] for n in rows.numbers[owners == owner]] for owner in range(3)]
    work = rows.regrouped(owners).work_of_parts(np.bincount(owners, minlength=4))
    assert work.tokens.tolist() == [*(len(build_forest(own, 16).tokens) for own in parts), 0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.bool])
def test_a_column_of_any_type_and_shape_reaches_a_rank_and_comes_back(dtype):
    own = torch.arange(12).view(6, 2).to(dtype)
    batch = Workload().group(1, [6]).batch().with_columns(own=own)
    share = pickle.loads(pickle.dumps(split_for_dp(batch, sizing(), trains=True)[0]))
    answer = SharePass(ValueOutputs(share.columns.own), share.column_index, 6)
    answer = pickle.loads(pickle.dumps(answer))
    torch.testing.assert_close(answer.outputs.values, own)
    assert answer.column_index.tolist() == list(range(6))


def test_every_rank_gets_whole_rounds_of_micro_batches():
    layout = Parallelism(pipeline=2, virtual_pipeline=2, data=2)
    batch = Workload().group(1, [61]).group(1, [20]).group(1, [20]).group(1, [20]).batch()
    assert sorted(tokens(split_for_dp(batch, sizing(layout), trains=True))) == [
        [20, 20, 20, 1],
        [61, 1, 1, 1],
    ]


def test_a_stage_is_sent_its_own_layers_routes_and_each_tokens_once():
    def routed(ids):
        experts = (ids[:-1, None, None] + np.arange(6)[:, None] + np.arange(2)).astype(np.uint8)
        return episode(replace(turn(ids[:40], ids[40:]), routes=Routes(0, ids[:-1], experts, 0)))

    batch = to_batch([routed(np.int32([*range(40), *[n] * 5])) for n in (50, 60, 70)])
    able = sizing(Parallelism(pipeline=3), routed_layers=((), (0, 1, 4), (2, 3, 5)))
    assert not split_for_dp(batch, able, trains=True)[0].routes
    [share] = split_for_dp(batch, able, trains=True, replays=True)
    assert {n: own.experts.nbytes for n, own in share.routes.items()} == {1: 55 * 6, 2: 55 * 6}
    for stage in (1, 2):
        for part in share.micro_batches(stage):
            forest = build_forest(part.rows, 16, multiple=64)
            experts, is_known = forest.routes
            assert is_known.sum() == 40 + 4 * len(part.rows)
            layers = experts[is_known, :, 0] - forest.tokens[is_known, None]
            assert set(map(tuple, layers.tolist())) == {able.routed_layers[stage]}
