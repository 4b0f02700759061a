import torch

from agentic_rl.weights.buckets import in_buckets


def test_buckets_are_bounded_and_a_large_tensor_travels_alone():
    tensors = [
        (name, torch.zeros(size)) for name, size in zip("abcde", [1, 2, 1, 9, 1], strict=True)
    ]
    assert ["".join(bucket) for bucket in in_buckets(tensors, 12)] == ["ab", "c", "d", "e"]
