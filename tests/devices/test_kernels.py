import torch
from torch.nn import functional

from agentic_rl.devices.kernels import rms_norm, swiglu


def assert_same_with_gradients(ours, theirs, inputs):
    upstream = torch.randn_like(theirs)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, upstream) for y in (ours, theirs)))


def test_swiglu():
    x = torch.randn(5, 1, 12, requires_grad=True)
    assert_same_with_gradients(swiglu(x), functional.silu(x[..., :6]) * x[..., 6:], [x])


def test_rms_norm():
    x, weight = torch.randn(5, 1, 3, 8, requires_grad=True), torch.randn(8, requires_grad=True)
    expected = functional.rms_norm(x, [8], weight, 0.1)
    assert_same_with_gradients(rms_norm(x, weight, 0.1), expected, [x, weight])
