import math

import pytest
import torch

from agentic_rl.algorithms.losses import ClippedPolicyLoss, kl_estimate
from agentic_rl.core.batch import Columns
from agentic_rl.core.model import TokenOutputs


def test_clipping_by_hand():
    logprobs = torch.tensor([1.5, 1.5, 0.5, 0.5, 1.25]).log().requires_grad_()
    zeros = torch.zeros(5)
    advantages = torch.tensor([2.0, -2.0, 2.0, -2.0, 2.0])
    columns = Columns(*[zeros] * 5, advantages=advantages, old_logprobs=zeros)
    loss, outputs = ClippedPolicyLoss(clip_low=0.2, clip_high=0.3), TokenOutputs(logprobs, zeros)

    values = loss(outputs, columns)
    values.sum().backward()

    assert values.tolist() == pytest.approx([-2.6, 3.0, -1.0, 1.6, -2.5])
    assert logprobs.grad.tolist() == pytest.approx([0.0, 3.0, -1.0, 0.0, -2.5])
    assert loss.diagnostics(outputs, columns)["clip_fraction"].tolist() == [1, 0, 0, 1, 0]


@pytest.mark.parametrize(
    ("estimator", "expected"), [("k1", 0.5), ("k2", 0.125), ("k3", math.exp(-0.5) - 0.5)]
)
def test_kl_by_hand(estimator, expected):
    estimate = kl_estimate(torch.tensor(-1.0), torch.tensor(-1.5), estimator)
    assert float(estimate) == pytest.approx(expected)


def test_k3_is_capped():
    assert kl_estimate(torch.tensor(-200.0), torch.tensor(0.0), "k3") == 10
