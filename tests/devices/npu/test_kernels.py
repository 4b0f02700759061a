"""Our calls of the fused operators, on a reference that follows their manual."""

import importlib
import os
import runpy
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from agentic_rl.core.segments import Segments
from agentic_rl.devices.attention import _Attention
from agentic_rl.devices.kernels import rotate
from tests.support import forests
from tests.support.experts import assert_equals_one_product_each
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


def test_swiglu(kernels):
    x = torch.randn(5, 1, 12, requires_grad=True)
    assert_same_with_gradients(kernels.swiglu(x), functional.silu(x[..., :6]) * x[..., 6:], [x])


def test_rms_norm(kernels):
    x, weight = torch.randn(5, 1, 3, 8, requires_grad=True), torch.randn(8, requires_grad=True)
    expected = functional.rms_norm(x, [8], weight, 0.1)
    assert_same_with_gradients(kernels.rms_norm(x, weight, 0.1), expected, [x, weight])


def test_rotation(kernels):
    x, angles = torch.randn(5, 3, 8), torch.randn(5, 1, 4).repeat(1, 1, 2)
    tables = angles.cos(), angles.sin()
    torch.testing.assert_close(kernels.rotated(x, *tables), rotate(x, *tables))


def test_grouped_products(kernels):
    assert_equals_one_product_each(lambda counts: kernels.NpuGrouped(counts, torch.device("cpu")))


@pytest.fixture(scope="module")
def attend(kernels):
    kernel = kernels.NpuAttention()
    return lambda *arguments: _Attention.apply(*arguments, kernel)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_attention_over_any_forest(attend, dtype):
    for forest in [([5, 1, 3], [0, 0, 0]), *map(forests.random_forest, range(10))]:
        forests.assert_equals_dense_attention(attend, *forest, dtype)


def test_more_segments_than_one_call_takes(attend):
    forests.assert_equals_dense_attention(attend, [1] * 1025 + [3, 2], [0] * 1026 + [2])


def test_more_tokens_than_one_call_takes(kernels):
    segments = Segments.of_forest([600_000, 400_000, 5], [0, 0, 0])
    calls = segments.calls(kernels.NpuAttention.limits)
    assert [call.keys.lengths for call in calls] == [[600_000, 400_000], [5]]


_ON_THE_DEVICE = """
import pytest, torch, torch_npu
from agentic_rl.devices import kernels
from agentic_rl.trainers.head import token_values
from tests.support.operators import Operators

x, table = torch.ones(5, 3, 8, device="npu"), torch.ones(5, 1, 8, device="npu")
for name in ("npu_swiglu", "npu_rms_norm", "npu_rotary_mul"):
    setattr(torch_npu, name, lambda x, *_, name=name, **__: print(name) or x[None])
with Operators() as unfused:
    kernels.swiglu(x), kernels.rms_norm(x, x[0, 0], 0.1), kernels.rotate(x, table, table)
assert not unfused.calls, unfused.calls

filler, weight = x[:0, 0], x[:1, 0].requires_grad_()
token_values(filler, weight).sum().backward()
with pytest.raises(RuntimeError, match="empty product"):
    (filler @ weight[0]).sum().backward()
"""


@pytest.mark.slow
def test_on_the_device_each_is_one_fused_call_and_an_empty_product_is_refused(ascend):
    command = [sys.executable, "-c", _ON_THE_DEVICE]
    result = subprocess.run(command, env=os.environ | ascend, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.split() == ["npu_swiglu", "npu_rms_norm", "npu_rotary_mul"]
