import pytest
import torch

from agentic_rl.weights.buckets import HostTensor, in_buckets


def test_buckets_are_bounded_and_a_large_tensor_travels_alone():
    tensors = [
        (name, torch.zeros(size)) for name, size in zip("abcde", [1, 2, 1, 9, 1], strict=True)
    ]
    assert ["".join(bucket) for bucket in in_buckets(tensors, 12)] == ["ab", "c", "d", "e"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_tensor_comes_back_from_read_only_bytes(dtype):
    tensor = torch.randn(3, 5).to(dtype).T
    host = HostTensor.of(tensor)
    host.data.flags.writeable = False
    assert torch.equal(host.view(), tensor)
