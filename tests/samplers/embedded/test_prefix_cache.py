from agentic_rl.samplers.embedded.scheduler import ROOT, PrefixCache


def test_eviction_takes_the_oldest_leaves_and_spares_what_is_pinned():
    cache = PrefixCache(capacity=7)
    older, newer, pinned = (cache.insert(ROOT, path) for path in ([1, 2, 3], [4, 5], [6, 7]))
    cache.unpin(older)
    cache.unpin(newer)
    assert cache.pinned == 2

    cache.insert(ROOT, [8, 9])

    assert cache.match(ROOT, [1, 2, 3]) == older[:1]
    assert cache.match(ROOT, [4, 5, 0]) == newer
    assert cache.match(ROOT, [6, 7]) == pinned


def test_a_reused_slot_does_not_inherit_children():
    cache = PrefixCache(capacity=2)
    cache.unpin(cache.insert(ROOT, [1, 2]))
    slots = cache.insert(ROOT, [3]) + cache.insert(ROOT, [4])
    assert [cache.match(slot, [2]) for slot in slots] == [[], []]
