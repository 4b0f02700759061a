import pytest
import torch

from agentic_rl.algorithms.aggregation import loss_weights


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
