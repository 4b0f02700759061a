import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import pytest
import torch

from agentic_rl.devices.rendezvous import FileRendezvous
from agentic_rl.weights.transports import Broadcast, BucketMeta, Gathering, SharedMemory, in_buckets
from tests.support.local import CPU


def test_buckets_are_bounded_and_a_large_tensor_travels_alone():
    tensors = [
        (name, torch.zeros(size)) for name, size in zip("abcde", [1, 2, 1, 9, 1], strict=True)
    ]
    assert ["".join(bucket) for bucket in in_buckets(tensors, 12)] == ["ab", "c", "d", "e"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("apart", [False, True])
def test_buckets_of_any_size_arrive_whole_and_their_note_is_small(tmp_path, apart, dtype):
    transport = Broadcast(CPU, 1, FileRendezvous(tmp_path)) if apart else SharedMemory(CPU, 1)
    with ThreadPoolExecutor() as threads:
        connecting = threads.submit(transport.open_receiver, 0)
        sender, receiver = transport.open_sender(0), connecting.result()
    assert transport.open_sender(1) is None
    for rows in (3, 5000, 7):
        bucket = {"a": torch.randn(rows, 5).to(dtype).T, "b": torch.randn(3).to(dtype)}
        note = pickle.dumps(BucketMeta.send(bucket, sender))
        assert len(note) < 500
        torch.testing.assert_close(pickle.loads(note).receive(receiver), bucket, atol=0, rtol=0)
    sender.release()


@pytest.mark.parametrize(
    ("model_gib", "given", "expected"), [(1, 0, 2**27), (64, 0, 2**28), (999, 0, 2**31), (64, 9, 9)]
)
def test_automatic_buckets_grow_with_the_model_up_to_a_bound(model_gib, given, expected):
    in_buckets(Gathering(buckets := Mock(), model_gib * 2**30), given)
    buckets.assert_called_once_with(expected)


def test_a_gathering_keeps_its_buckets_when_other_tensors_follow():
    gathering = Gathering(lambda size: iter([{str(size): torch.ones(1)}]), 4)
    rest = [(name, torch.ones(2)) for name in "abc"]
    assert list(map("".join, in_buckets(gathering.followed_by(rest), 16))) == ["16", "ab", "c"]


def test_each_of_several_ranks_broadcasts_only_its_stripe(tmp_path):
    transport = Broadcast(CPU, 2, FileRendezvous(tmp_path)).for_ranks(8)
    with ThreadPoolExecutor(10) as threads:
        receiving = threads.map(transport.open_receiver, range(2))
        ends, receivers = list(threads.map(transport.open_sender, range(8))), list(receiving)
        assert [rank for rank, end in enumerate(ends) if end] == [0, 2, 4, 6]
        for size, shares in ((4096, [1024] * 4), (1100, [512, 512, 76, 0]), (3, [3, 0, 0, 0])):
            for number, sender in enumerate(ends[::2]):  # each byte then tells who sent it
                meta = BucketMeta.send({"a": torch.full([size], number).byte()}, sender)
            for bucket in threads.map(meta.receive, receivers):
                assert torch.equal(
                    bucket["a"].long(), torch.repeat_interleave(torch.tensor(shares))
                )
