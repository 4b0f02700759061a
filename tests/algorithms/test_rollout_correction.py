import asyncio
import random
from dataclasses import replace

import pytest
import torch

from agentic_rl.algorithms.config import CorrectionConfig
from agentic_rl.algorithms.losses import PolicyLoss
from agentic_rl.algorithms.rollout_correction import Correction
from agentic_rl.algorithms.updates import PolicyUpdates
from agentic_rl.batching.rows import to_batch
from agentic_rl.core.episode import Group
from agentic_rl.core.model import Roles
from tests.support import reference
from tests.support.episodes import episode, random_groups, turn
from tests.support.jobs import make_config, make_method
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


BFLOAT16 = {"model": {"dtype": "bfloat16"}}


@pytest.mark.parametrize(
    ("sections", "mode"),
    [
        (BFLOAT16, "truncate"),
        ({"cluster": {"device": "npu"}}, "truncate"),
        ({"cluster": {"device": "npu"}, "model": {"dtype": "float32"}}, "none"),
        ({"cluster": {"device": "cpu"}}, "none"),
        ({}, "none"),  # the device may yet be a CPU
        (BFLOAT16 | {"algorithm": {"name": "sft"}}, "none"),
        (BFLOAT16 | {"correction": {"mode": "none"}}, "none"),
        (BFLOAT16 | {"correction": {"bfloat16": False}}, "none"),
    ],
)
def test_auto_corrects_bfloat16_and_leaves_float32_alone(sections, mode):
    assert make_config(**sections).correction_mode == mode


def learn(folder, algorithm, correction, groups=None):
    """As a bfloat16 job would, but in float32, from tokens whose ratios lie on both sides of 2."""
    rng = random.Random(0)

    def resampled(member):
        turns = [
            replace(t, logprobs=[rng.uniform(-8, -4) for _ in t.sampled_ids]) for t in member.turns
        ]
        return replace(member, turns=turns)

    groups = groups or [Group(list(map(resampled, g.episodes))) for g in random_groups(rng)]
    trainer = make_trainer(folder, {"adam_eps": 1e-3, "max_grad_norm": None}, micro_batch_tokens=60)
    method = make_method("grpo", algorithm=algorithm, correction=correction, **BFLOAT16)
    learned = asyncio.run(method.learn(groups, Roles({"policy": (policy := Awaited(trainer))})))
    return gradients(trainer), learned.metrics, [call[0] for call in policy.calls]


@pytest.mark.parametrize(
    "algorithm",
    [
        {},
        {"loss": "gspo", "aggregation": "seq-mean-token-mean"},
        {"loss": "cispo", "entropy_coef": 0.05},
        {"updates_per_batch": 2},
    ],
)
def test_correcting_in_the_loss_equals_two_passes(tiny, algorithm):
    found, metrics, calls = learn(tiny(), algorithm, {})
    expected, two_pass, more = learn(tiny(), algorithm, {"mode": "truncate", "bfloat16": False})

    torch.testing.assert_close(found, expected, atol=1e-6, rtol=1e-5)
    assert more[0] == "score"
    assert "updates_per_batch" in algorithm or calls == ["forward_backward", "step"]
    assert abs(metrics["correction/weight"] - 1) > 0.01
    for name in ("policy/loss", "correction/weight", "correction/dropped", "logprob_gap/max"):
        assert metrics[name] == pytest.approx(two_pass[name], abs=1e-5)


@pytest.mark.parametrize(
    "correction", [{"mode": "mask"}, {"level": "geometric"}, {"veto": "max", "veto_high": 5.0}]
)
def test_a_correction_that_drops_tokens_or_reads_episodes_scores_first(tiny, correction):
    assert learn(tiny(), {}, correction)[2][0] == "score"


def test_a_corrected_step_with_nothing_to_learn_still_compares_a_row(tiny):
    _, metrics, _ = learn(
        tiny(), {}, {}, [Group([episode(turn([5], [6, 7], logprobs=[-5.0] * 2))] * 2)]
    )
    assert "logprob_gap/max" in metrics
    assert "correction/weight" not in metrics
