import math

import pytest
import torch

from agentic_rl.core.gap import GUARDED, gap_metrics, pool


def test_pooling_equals_measuring_all_the_tokens_together():
    differences = torch.tensor([0.1, -0.7, 0.2, 0.0])
    first, second = gap_metrics(differences[:1]) | {"other": 1}, gap_metrics(differences[1:])
    together = gap_metrics(differences) | {"other": 1, GUARDED: second[GUARDED]}
    assert pool(first, second) == pytest.approx(together)
    assert pool(gap_metrics(differences[:0]), second) == second


@pytest.mark.parametrize(
    ("tokens", "guarded"),  # of each kind: how many, their gap and their temperature
    [
        ([(64, 0.2, 1.0)], 0.2),
        ([(64, 0.2, 0.5)], 0.2),
        ([(64, 2.0, 0.01)], 0.02),
        ([(64, 0.2, 1.0), (6400, 0.1, 0.01)], 0.2),
        ([(6400, 0.0, 1.0), (64, 30.0, 0.01)], 0.3),
        ([(64, 0.2, 1.0), (63, math.nan, 1.0)], 0.2),
        ([(64, 0.2, 1.0), (64, math.nan, 0.1)], math.inf),
    ],
)
def test_no_kind_of_token_raises_or_hides_the_gap_of_another(tokens, guarded):
    gaps, temperatures = torch.tensor([kind for count, *kind in tokens for _ in range(count)]).T
    assert gap_metrics(gaps, temperatures)[GUARDED] == pytest.approx(guarded)
