import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from agentic_rl.devices.rendezvous import FileRendezvous
from agentic_rl.weights.transports import Broadcast, BucketMeta, SharedMemory, in_buckets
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
