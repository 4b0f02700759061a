import asyncio
from dataclasses import replace

import pytest
import torch

from agentic_rl.algorithms.config import CorrectionConfig
from agentic_rl.algorithms.losses import PolicyLoss
from agentic_rl.algorithms.rollout_correction import Correction
from agentic_rl.algorithms.updates import PolicyUpdates
from agentic_rl.batching.rows import to_batch
from agentic_rl.core.model import Roles
from tests.support import reference
from tests.support.episodes import episode, turn
from tests.support.local import Awaited, gradients, make_trainer

RATIOS = torch.tensor([4.0, 1.0, 0.25, 0.64])  # two episodes of two tokens
ADVANTAGES = torch.tensor([1.0, 1.0, -1.0, -1.0])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [2, 1, 0.25, 0.64]),
        ({"low": 0.5}, [2, 1, 0.5, 0.64]),
        ({"mode": "mask", "low": 0.5}, [0, 1, 0, 0.64]),
        ({"level": "sequence", "high": 3}, [3, 3, 0.16, 0.16]),
        ({"level": "geometric", "high": 3}, [2, 2, 0.4, 0.4]),
        ({"mode": "none", "veto": "max", "veto_high": 3}, [0, 0, 1, 1]),
        ({"mode": "none", "veto": "geometric", "veto_low": 0.5, "veto_high": 3}, [1, 1, 0, 0]),
        ({"mode": "none", "veto": "kl3", "veto_high": 0.5}, [0, 0, 1, 1]),  # 0.81 and 0.36
        ({"veto": "kl3", "veto_high": 0.1, "veto_negative_only": True}, [2, 1, 0, 0]),
    ],
)
def test_by_hand(options, expected):
    batch = to_batch([episode(turn([1], [2, 3], logprobs=[-3.0, -3.0]))] * 2)
    columns = batch.with_columns(old_logprobs=RATIOS.log() - 3, advantages=ADVANTAGES).columns
    correction = Correction(CorrectionConfig(**{"mode": "truncate"} | options))
    assert correction.weights(columns).tolist() == pytest.approx(expected, rel=1e-5)


def test_stale_tokens_are_weighted_and_dropped_ones_leave_the_denominator(tiny):
    model = reference.load(tiny())
    turns = [turn([5], [6, 7]), turn([5], [8, 9])]
    logprobs = torch.cat([reference.score_episode(model, episode(t))[0] for t in turns])
    (-(logprobs * ADVANTAGES * torch.tensor([0, 1, 0.25, 0.64])).sum() / 3).backward()
    sampled = (logprobs.detach() - RATIOS.log()).view(2, 2).tolist()
    episodes = [episode(replace(t, logprobs=mu)) for t, mu in zip(turns, sampled, strict=True)]
    batch = to_batch(episodes).with_columns(advantages=ADVANTAGES)

    trainer = make_trainer(tiny(), {"max_grad_norm": None})
    updates = PolicyUpdates(PolicyLoss(), correction=Correction(CorrectionConfig(mode="mask")))
    learned = asyncio.run(updates.run(batch, Roles({"policy": Awaited(trainer)}), 1e-3, version=1))

    torch.testing.assert_close(gradients(trainer), reference.gradients(model), atol=1e-5, rtol=0)
    assert learned.metrics["correction/dropped"] == 0.25
    assert "logprob_gap/max" not in learned.metrics  # version 0 sampled them all
    recorded = [value for n in (0, 1) for value in learned.advantages.of_episode(n)[0]]
    assert recorded == pytest.approx([torch.nan, *ADVANTAGES[1:].tolist()], nan_ok=True)
