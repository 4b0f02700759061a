import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from agentic_rl.samplers.drawing import draw

DRAWS = 6000
# In one node and in several, on each of three levels, and the last of a vocabulary that fills none.
CHANCES = {0: 0.3, 1: 0.05, 63: 0.1, 64: 0.2, 130: 0.02, 4096: 0.08, 4098: 0.25}


@pytest.mark.parametrize("varies", ["seed", "position"])
def test_draws_follow_the_distribution_and_not_each_other(varies):
    probs = torch.zeros(max(CHANCES) + 1)
    probs[list(CHANCES)] = torch.tensor(list(CHANCES.values()))
    numbers = (range(DRAWS), [7] * DRAWS)[:: 1 if varies == "seed" else -1]

    tokens = draw(probs.expand(DRAWS, -1), *numbers)

    counts = tokens.bincount(minlength=len(probs))
    assert ((counts - DRAWS * probs).abs() <= 4 * (DRAWS * probs * (1 - probs)).sqrt()).all()
    repeats = (tokens[1:] == tokens[:-1]).float().mean().item()
    assert repeats == pytest.approx(probs.square().sum().item(), abs=0.025)


def test_a_draw_depends_only_on_its_own_row_and_survives_rounding():
    logits = torch.randn(200, 5000, generator=torch.Generator().manual_seed(0))
    seeds, positions = [2**63 - 1 - n for n in range(200)], list(range(200))
    tokens = draw(logits.softmax(1), seeds, positions)
    assert draw(logits[9:12].softmax(1), seeds[9:12], positions[9:12]).equal(tokens[9:12])
    assert draw((logits * (1 + 1e-5)).softmax(1), seeds, positions).equal(tokens)


def test_any_batch_takes_the_same_operators():
    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen[-1].append(operator)
            return operator(*args, **kwargs or {})

    seen = []
    for rows in (2, 64):
        probs = torch.rand(rows, 151936)
        seen.append([])
        with Noting():
            draw(probs, range(rows), range(rows))
    assert seen[0] == seen[1]
