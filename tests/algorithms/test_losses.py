import math

import pytest
import torch

from agentic_rl.algorithms.losses import (
    Cispo,
    Clipped,
    CrossEntropy,
    ImportanceSampling,
    KlControl,
    PolicyLoss,
    SequenceClipped,
    kl_estimate,
    loss_weights,
)
from agentic_rl.core.batch import Columns
from agentic_rl.core.model import TokenOutputs


@pytest.mark.parametrize(
    ("aggregation", "expected"),
    [
        ("token-mean", [1 / 4] * 4),
        ("seq-mean-token-mean", [1 / 6, 1 / 6, 1 / 6, 1 / 2]),
        ("seq-mean-token-sum", [1 / 2] * 4),
    ],
)
def test_by_hand(aggregation, expected):
    assert loss_weights(torch.tensor([2, 2, 2, 7]), aggregation).tolist() == pytest.approx(expected)


def test_a_constant_length():
    weights = loss_weights(torch.tensor([2, 2, 2, 7]), "seq-mean-token-sum-norm", nominal_length=5)
    assert weights.tolist() == pytest.approx([0.1] * 4)


def test_clipping_by_hand():
    logprobs = torch.tensor([1.5, 1.5, 0.5, 0.5, 1.25]).log().requires_grad_()
    zeros = torch.zeros(5)
    advantages = torch.tensor([2.0, -2.0, 2.0, -2.0, 2.0])
    columns = Columns(episode=zeros, advantages=advantages, old_logprobs=zeros)
    loss, outputs = PolicyLoss(Clipped(0.2, 0.3)), TokenOutputs(logprobs, zeros)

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


RATIOS, ADVANTAGES = [5.0, 0.25, 5.0, 0.8], [2.0, 2.0, -1.0, -1.0]
LOGS = [math.log(ratio) for ratio in RATIOS]


@pytest.mark.parametrize(
    ("objective", "values", "slopes"),
    [
        (ImportanceSampling(), [-10, -0.5, 5, 0.8], [-10, -0.5, 5, 0.8]),
        (Clipped(0.5, 0.2, dual=3), [-2.4, -0.5, 3, 0.8], [0, -0.5, 0, 0.8]),
        (Cispo(0.5, 3), [-8 * LOGS[0], -LOGS[1], 4 * LOGS[2], 0.8 * LOGS[3]], [-8, -1, 4, 0.8]),
        (CrossEntropy(), [-2 * LOGS[0], -2 * LOGS[1], LOGS[2], LOGS[3]], [-2, -2, 1, 1]),
        # The episodes' ratios are the roots of 1.25 and of 4.
        (SequenceClipped(0.1, 0.1), [-2.2, -2.2, 2, 2], [0, 0, 2, 2]),
    ],
)
def test_each_objective_off_policy(objective, values, slopes):
    logprobs, zeros = torch.tensor(LOGS, requires_grad=True), torch.zeros(4)
    own = {"advantages": torch.tensor(ADVANTAGES), "old_logprobs": zeros}
    loss = objective(
        TokenOutputs(logprobs, zeros), Columns(episode=torch.tensor([7, 7, 3, 3]), **own)
    )
    loss.sum().backward()
    assert (loss.tolist(), logprobs.grad.tolist()) == (pytest.approx(values), pytest.approx(slopes))


@pytest.mark.parametrize(("kl", "coef"), [(0.11, 2.02), (9.0, 2.04), (0.0, 1.96)])
def test_an_adaptive_coefficient(kl, coef):
    (control := KlControl(2.0, target=0.1, horizon=100)).adapt(kl, episodes=10)
    assert control.coef == pytest.approx(coef)
