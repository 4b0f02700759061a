"""Our calls of the fused operators, on a reference that follows their manual."""

import importlib
import runpy
import sys
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional

from agentic_rl.core.segments import Segments
from tests.support.jobs import REPOSITORY


@pytest.fixture(scope="module")
def kernels():
    operators = runpy.run_path(REPOSITORY / "tests/support/ascend/torch_npu/operators.py")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "torch_npu", SimpleNamespace(**operators))
        return importlib.import_module("agentic_rl.devices.npu.kernels")


def assert_same_with_gradients(ours, theirs, inputs):
    upstream = torch.randn_like(theirs)
    torch.testing.assert_close(ours, theirs)
    gradients = (torch.autograd.grad(y, inputs, upstream) for y in (ours, theirs))
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def assert_equals_dense_attention(kernels, branches):
    """A branch is how much of the last path it keeps, and how many tokens it adds."""
    paths, count = [[]], 0
    for kept, added in branches:
        paths.append([*paths[-1][:kept], *range(count, count := count + added)])
    visible = torch.zeros(count, count, dtype=torch.bool)
    for path in (paths := paths[1:]):
        for depth, token in enumerate(path):
            visible[token, path[: depth + 1]] = True
    index = torch.tensor([token for path in paths for token in path])
    segments = Segments([added for _, added in branches], list(map(len, paths)), index)
    torch.manual_seed(0)
    q, k, v = (torch.randn(count, heads, 8, requires_grad=True) for heads in (4, 2, 2))
    expected = functional.scaled_dot_product_attention(
        *(x.transpose(0, 1) for x in (q, k, v)), visible, scale=0.3, enable_gqa=True
    )
    actual = kernels.attend(q, k[index], v[index], segments, 0.3)
    assert_same_with_gradients(actual, expected.transpose(0, 1), [q, k, v])


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(1, 6)), min_size=1, max_size=5))
def test_attention_over_any_forest(kernels, branches):
    assert_equals_dense_attention(kernels, branches)


def test_attention_over_packed_rows(kernels):
    assert_equals_dense_attention(kernels, [(0, 5), (0, 1), (0, 3)])


def test_more_segments_than_one_call_takes(kernels):
    assert_equals_dense_attention(kernels, [(0, 3)] + [(2, 1)] * 1030)


def test_more_keys_than_one_call_takes(kernels):
    segments = Segments([1, 2, 3], [600_000, 400_000, 5], torch.empty(0))
    assert list(kernels._calls(segments)) == [([1, 2], [600_000, 400_000]), ([3], [5])]


def test_swiglu(kernels):
    x = torch.randn(5, 1, 12, requires_grad=True)
    assert_same_with_gradients(kernels.swiglu(x), functional.silu(x[..., :6]) * x[..., 6:], [x])


def test_rms_norm(kernels):
    x, weight = torch.randn(5, 1, 3, 8, requires_grad=True), torch.randn(8, requires_grad=True)
    expected = functional.rms_norm(x, [8], weight, 0.1)
    assert_same_with_gradients(kernels.rms_norm(x, weight, 0.1), expected, [x, weight])
