import pytest
import torch
from torch.nn import functional
from transformers.models.glm4_moe.modeling_glm4_moe import apply_rotary_pos_emb

from agentic_rl.devices.kernels import rms_norm, rotate, swiglu
from tests.support.operators import Operators


def assert_same_with_gradients(ours, theirs, inputs):
    upstream = torch.randn_like(theirs)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, upstream) for y in (ours, theirs)))


def test_swiglu():
    x = torch.randn(5, 1, 12, requires_grad=True)
    assert_same_with_gradients(swiglu(x), functional.silu(x[..., :6]) * x[..., 6:], [x])


@pytest.mark.parametrize("size", [8, 4], ids=["whole", "partial"])
def test_rotation(size):
    x, angles = torch.randn(5, 3, 8, requires_grad=True), torch.randn(5, size // 2).repeat(1, 2)
    cos, sin = 1.3 * angles.cos(), 1.3 * angles.sin()
    expected, _ = apply_rotary_pos_emb(x, x, cos, sin)
    assert_same_with_gradients(rotate(x, cos[:, None], sin[:, None]), expected, [x])


def test_rms_norm():
    x, weight = torch.randn(5, 1, 3, 8, requires_grad=True), torch.randn(8, requires_grad=True)
    expected = functional.rms_norm(x, [8], weight, 0.1)
    assert_same_with_gradients(rms_norm(x, weight, 0.1), expected, [x, weight])


@pytest.mark.parametrize(
    ("kernel", "shapes", "launches", "passes"),
    [
        (swiglu, [], 6, 8),
        (lambda x, weight: rms_norm(x, weight, 0.1), [(128,)], 21, 38),
        (rotate, [(4096, 1, 128)] * 2, 7, 11),
    ],
    ids=["swiglu", "rms_norm", "rotation"],
)
def test_launches_and_passes_over_the_input_are_bounded(kernel, shapes, launches, passes):
    options = {"device": "meta", "dtype": torch.bfloat16}
    x = torch.empty(4096, 32, 128, requires_grad=True, **options)
    others = [torch.empty(shape, **options) for shape in shapes]
    upstream = torch.empty_like(kernel(x, *others))
    with Operators() as seen:
        torch.autograd.grad(kernel(x, *others), x, upstream)
    calls = [tensors for name, tensors in seen.calls if "empty" not in name]
    assert len(calls) <= launches
    assert sum(t.nbytes for tensors in calls for t in tensors) <= passes * x.nbytes
