import pickle
import random
from dataclasses import replace

import pytest

from agentic_rl.core.spans import SplicedIds, parts_of
from agentic_rl.core.splicing import self_contained, spliced
from tests.support.episodes import rewritten_turns, turn


def stored(turns):
    return sum(len(ids) for each in turns for ids in each.stored_ids)


def noise(rng, count):
    return [rng.randrange(3, 300) for _ in range(count)]


@pytest.mark.parametrize("distinct", [2, 300])
def test_spliced_turns_have_the_same_ids(distinct):
    with_spans = 0
    for seed in range(30):
        plain = rewritten_turns(random.Random(seed), distinct=distinct)
        found = pickle.loads(pickle.dumps(spliced(plain)))
        assert [list(t.context_ids) for t in found] == [t.context_ids for t in plain]
        assert [len(t.context_ids) for t in found] == [len(t.context_ids) for t in plain]
        with_spans += stored(found) < stored(plain) / 2
    assert with_spans > 20


def test_a_spliced_context_reads_like_a_list():
    ids = noise(random.Random(0), 200)
    edited = [1, *ids[:100], 2, *ids[100:]]
    context = spliced([turn(ids, [4]), turn(edited, [4])])[1].context_ids
    assert isinstance(context, SplicedIds)
    assert (context == edited, edited == context, context == ids) == (True, True, False)
    assert [context[at] for at in (0, 1, 101, -1)] == [1, ids[0], 2, ids[-1]]
    assert context[99:103] == edited[99:103]
    assert (context + ids, ids + context) == (edited + ids, ids + edited)
    with pytest.raises(IndexError):
        context[202]


def test_an_episode_that_never_forks_has_no_spans():
    ids = noise(random.Random(0), 200)
    turns = spliced([turn(ids, [4]), turn(ids, [4], 0), turn(ids, [4], 1)])
    assert [type(each.context_ids) for each in turns] == [list] * 3


@pytest.mark.parametrize("conversations", [1, 12])
@pytest.mark.parametrize("is_periodic", [False, True])
def test_conversations_that_take_turns_and_share_no_prefix_grow_linearly(
    conversations, is_periodic
):
    rng = random.Random(0)
    histories = [noise(rng, 100) for _ in range(conversations)]

    def turns():
        for step in range(30):
            for history in histories:
                history += history[-100:] if is_periodic else noise(rng, 100)
                yield turn([step, *history], [4])

    found = spliced(turns())
    assert stored(found) < 1.5 * sum(map(len, histories))
    assert max(len(parts_of(each.context_ids)) for each in found) <= 5


def test_thousands_of_nested_spans_are_read_and_pickled():
    ids = noise(random.Random(0), 70)
    turns = spliced(turn([step % 2, *ids], [4]) for step in range(1500))
    assert pickle.loads(pickle.dumps(turns[-1])).context_ids == [1, *ids]


def test_spans_follow_turns_that_were_removed_or_edited():
    ids = noise(random.Random(0), 200)
    turns = spliced(turn([step, *ids], [4]) for step in range(4))
    assert self_contained(turns) is turns
    for changed in (turns[1:], [replace(turns[0], context_ids=[9]), *turns[1:]]):
        found = self_contained(changed)
        assert found == changed
        assert 200 < stored(found) < 220
