import pytest
import torch

from agentic_rl.algorithms.critic import ClippedValueLoss
from agentic_rl.core.batch import Columns
from agentic_rl.core.model import ValueOutputs


def test_value_clipping_by_hand():
    values, zeros = torch.tensor([0.1, 0.5, -0.5], requires_grad=True), torch.zeros(3)
    columns = Columns(episode=zeros, old_values=zeros, returns=torch.ones(3))
    loss = ClippedValueLoss(0.2)(ValueOutputs(values), columns)
    loss.sum().backward()
    assert loss.tolist() == pytest.approx([0.405, 0.32, 1.125])
    assert values.grad.tolist() == pytest.approx([-0.9, 0.0, -1.5])
