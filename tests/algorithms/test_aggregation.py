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
