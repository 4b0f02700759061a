import pytest
import torch

from agentic_rl.core.gap import gap_metrics, pool


def test_pooling_equals_measuring_all_the_tokens_together():
    differences = torch.tensor([0.1, -0.7, 0.2, 0.0])
    first, second = gap_metrics(differences[:1]) | {"other": 1}, gap_metrics(differences[1:])
    assert pool(first, second) == pytest.approx(gap_metrics(differences) | {"other": 1})
    assert pool(gap_metrics(differences[:0]), second) == second
