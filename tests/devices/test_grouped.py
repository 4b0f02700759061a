import pytest
import torch

from agentic_rl.devices.grouped import OneByOne, TorchGrouped
from tests.support.experts import assert_equals_one_product_each


@pytest.mark.parametrize("kernel", [OneByOne, lambda n: TorchGrouped(n, torch.device("cpu"))])
def test_each_expert_multiplies_its_own_rows(kernel):
    assert_equals_one_product_each(kernel)
