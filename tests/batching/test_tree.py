import pickle

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from agentic_rl.batching.rows import PackedRows, depth_first_order
from agentic_rl.core.batch import Row
from agentic_rl.core.prefix import PrefixTree
from tests.support.workloads import Workload

ids = st.lists(st.integers(0, 2), max_size=6)
steps = st.lists(st.tuples(st.integers(0, 99), st.integers(0, 99), ids), min_size=1, max_size=12)


def grown(steps):
    """Each step continues some beginning of an earlier sequence."""
    tree = PrefixTree()
    prefixes, lists = [tree.empty], [[]]
    for which, kept, added in steps:
        which %= len(lists)
        kept %= len(lists[which]) + 1
        prefixes.append(tree.extend(prefixes[which].cut(kept), added))
        lists.append(lists[which][:kept] + added)
    return prefixes, lists


def common(first, second):
    return [*(a == b for a, b in zip(first, second, strict=False)), False].index(False)


@given(steps)
def test_prefixes_behave_as_lists_do(steps):
    pairs = list(zip(*grown(steps), strict=True))
    for prefix, plain in pairs:
        assert [prefix.ids(n).tolist() for n in range(4)] == [plain[n:] for n in range(4)]
        for other, other_plain in pairs:
            assert prefix.shared_length(other) == common(plain, other_plain)


@given(steps)
def test_in_depth_first_order_the_one_before_shares_the_most(steps):
    prefixes, lists = grown(steps)
    order = depth_first_order(prefixes)
    assert sorted(order) == list(range(len(lists)))
    for place in range(1, len(order)):
        shared = [common(lists[earlier], lists[order[place]]) for earlier in order[:place]]
        assert shared[-1] == max(shared)


@given(steps)
def test_rows_survive_packing(steps):
    rows = [Row(prefix, np.arange(prefix.length)) for prefix in grown(steps)[0]]
    found = pickle.loads(pickle.dumps(PackedRows.of(rows))).unpacked()
    for row, same in zip(rows, found, strict=True):
        assert (row.tokens.tolist(), row.actions.tolist()) == (
            same.tokens.tolist(),
            same.actions.tolist(),
        )


def test_thousands_of_turns_need_no_recursion():
    rows = Workload().thinking_agent(3000, kept=3, thought=2).batch().rows
    order = depth_first_order([row.inputs for row in rows])
    packed = pickle.loads(pickle.dumps(PackedRows.of([rows[number] for number in order])))
    assert len(packed.ids) == 3000 * 5
    assert packed.unpacked()[0].tokens.tolist() == rows[order[0]].tokens.tolist()
