import subprocess
import sys

import pytest
import torch

from agentic_rl.devices.cpu_matmul import is_zen_5_or_later, product

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")

LAYOUTS = {
    "contiguous": lambda rows, columns: torch.randn(rows, columns),
    "transposed": lambda rows, columns: torch.randn(columns, rows).T,
    "sliced": lambda rows, columns: torch.randn(rows + 3, 2 * columns)[3:, ::2],
    "expanded": lambda rows, columns: torch.randn(1, columns).expand(rows, columns),
}
IN_A_MODELS_PROCESS = """
import torch
from agentic_rl.devices.cpu_matmul import multiply_with_onednn

def outputs(dtype):
    torch.manual_seed(0)
    x, weight = (torch.randn(n, 160).to(dtype).requires_grad_() for n in (130, 200))
    y = torch.nn.functional.linear(x, weight)
    return y, *torch.autograd.grad(y, (x, weight), torch.randn(y.shape).to(dtype))

multiply_with_onednn()
with torch.profiler.profile() as profile:
    found = outputs(torch.float32)
assert sum(event.name == "mkldnn::_linear_pointwise" for event in profile.events()) == 3
torch.testing.assert_close(found, outputs(torch.float64), check_dtype=False, atol=1e-4, rtol=0)
"""


def product_and_whether_onednn_made_it(left, right):
    with torch.autograd.profiler.profile() as profile:
        result = product(left, right)
    return result, any("mkldnn::" in event.name for event in profile.function_events)


@pytest.mark.parametrize("left_layout", LAYOUTS)
@pytest.mark.parametrize("right_layout", LAYOUTS)
def test_any_layout_gives_float64s_product(left_layout, right_layout):
    torch.manual_seed(0)
    left, right = LAYOUTS[left_layout](131, 160), LAYOUTS[right_layout](160, 200)
    result, by_onednn = product_and_whether_onednn_made_it(left, right)
    assert by_onednn
    assert result.is_contiguous()
    torch.testing.assert_close(result.double(), left.double() @ right.double(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("rows", "size", "dtype"),
    [(4, 16, torch.float32), (0, 200, torch.float32), (200, 200, torch.bfloat16)],
)
def test_other_products_are_torchs_own(rows, size, dtype):
    left, right = torch.randn(rows, size, dtype=dtype), torch.randn(size, size, dtype=dtype)
    result, by_onednn = product_and_whether_onednn_made_it(left, right)
    assert not by_onednn
    assert torch.equal(result, left @ right)


def test_shapes_that_do_not_fit_get_torchs_error():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        product(torch.ones(200, 200), torch.ones(201, 200))


@pytest.mark.parametrize(
    ("vendor", "family", "expected"),
    [("AuthenticAMD", 26, True), ("AuthenticAMD", 25, False), ("GenuineIntel", 26, False)],
)
def test_only_processors_that_gain_are_chosen(vendor, family, expected):
    cpuinfo = f"processor\t: 0\nvendor_id\t: {vendor}\ncpu family\t: {family}\nmodel\t\t: 2\n"
    assert is_zen_5_or_later(cpuinfo) is expected


@pytest.mark.slow
def test_once_registered_it_computes_a_layer_and_its_gradients():
    subprocess.run([sys.executable, "-c", IN_A_MODELS_PROCESS], check=True)
