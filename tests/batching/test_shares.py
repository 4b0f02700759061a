from agentic_rl.batching.rows import to_batch
from agentic_rl.batching.shares import deal
from agentic_rl.core.parallelism import Parallelism
from tests.support.episodes import episode, turn


def deal_to_all(batch, layout):
    return [deal(batch, 1000, 1, layout, rank) for rank in range(layout.data)]


def lengths(shares):
    return [[len(micro_batch.forest.tokens) for micro_batch in share] for share in shares]


def batch_of(*contexts):
    return to_batch([episode(turn([3 + i] * length, [9])) for i, length in enumerate(contexts)])


def test_ranks_are_balanced_by_tokens_and_not_by_rows():
    shares = deal_to_all(batch_of(60, 20, 20, 20), Parallelism(data=2))
    assert lengths(shares) == [[60], [60]]
    assert [share[0].column_index.tolist() for share in shares] == [[0], [1, 2, 3]]


def test_every_rank_gets_whole_rounds_of_evenly_divisible_micro_batches():
    layout = Parallelism(tensor=2, sequence=True, pipeline=2, virtual_pipeline=2, data=2)
    assert lengths(deal_to_all(batch_of(61, 20, 20, 20), layout)) == [
        [62, 2, 2, 2],
        [20, 20, 20, 2],
    ]
