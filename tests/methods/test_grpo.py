import asyncio
import copy
import random
from dataclasses import replace

import pytest
import torch

from agentic_rl.core.episode import Group
from agentic_rl.core.model import Roles
from tests.support import reference
from tests.support.episodes import episode, failed, random_groups, turn
from tests.support.jobs import make_method
from tests.support.local import Awaited, gradients, make_frozen, make_trainer

UNCLIPPED = {"adam_eps": 1e-3, "max_grad_norm": None}


def learn(groups, policy, frozen=None, **keys):
    grpo = make_method("grpo", algorithm=keys, trainer={"lr": 5e-3})
    return asyncio.run(grpo.learn(groups, Roles({"policy": policy, "reference": frozen}))).metrics


def without_signal(group):
    return Group([replace(member, reward=0.1) for member in group.episodes])


def episodes_of(groups):
    return [member for group in groups for member in group.episodes]


def test_several_updates_with_kl_and_entropy_equal_the_reference(tiny):
    groups = random_groups(random.Random(0), groups=4)
    groups[1] = without_signal(groups[1])
    episodes, advantages = episodes_of(groups), reference.grpo_advantages(groups)
    model, frozen = reference.load(tiny()), reference.load(tiny(seed=1))
    old = copy.deepcopy(model)
    adam = torch.optim.Adam(model.parameters(), lr=5e-3, eps=1e-3)
    losses = []
    for half in [slice(0, 6), slice(6, 12)] * 2:
        adam.zero_grad()
        loss = reference.grpo_loss(model, episodes[half], advantages[half], old, frozen, 0.1, 0.02)
        loss.backward()
        adam.step()
        losses.append(loss.item())

    trainer = make_trainer(tiny(), UNCLIPPED, micro_batch_tokens=60)
    metrics = learn(
        groups,
        Awaited(trainer),
        Awaited(make_frozen(tiny(seed=1))),
        kl_coef=0.1,
        entropy_coef=0.02,
        updates_per_batch=2,
        epochs_per_batch=2,
    )

    expected = dict(model.named_parameters())
    torch.testing.assert_close(dict(trainer.weights()), expected, atol=1e-5, rtol=0)
    assert metrics["policy/loss"] == pytest.approx(sum(losses) / 4, abs=1e-5)
    assert metrics["policy/clip_fraction"] > 0.05


def test_a_group_without_signal_is_not_computed_but_stays_in_the_denominator(tiny):
    groups = random_groups(random.Random(1))
    groups[0] = without_signal(groups[0])
    model = reference.load(tiny())
    advantages = reference.grpo_advantages(groups)
    reference.grpo_loss(model, episodes_of(groups), advantages, old=model).backward()

    policy = Awaited(make_trainer(tiny(), UNCLIPPED))
    learn(groups, policy)

    assert [call[0] for call in policy.calls] == ["forward_backward", "step"]
    assert policy.calls[0][1].columns.episode.unique().tolist() == [3, 4, 5, 6, 7, 8]
    expected = {name: parameter.grad for name, parameter in model.named_parameters()}
    torch.testing.assert_close(gradients(policy.model), expected, atol=1e-5, rtol=0)


def test_a_step_without_any_signal_still_compares_sampler_and_trainer(tiny):
    sampled = episode(turn([5, 6], [7], logprobs=[-50.0]))
    trainer = make_trainer(tiny())
    before = copy.deepcopy(dict(trainer.weights()))
    metrics = learn([Group([sampled, sampled])], Awaited(trainer))
    logprob = reference.score_episode(reference.load(tiny()), sampled)[0].item()
    assert metrics["logprob_gap/max"] == pytest.approx(50 + logprob, abs=1e-4)
    assert metrics["tokens/computed"] == 0
    torch.testing.assert_close(dict(trainer.weights()), before, atol=0, rtol=0)


def test_failed_episodes_change_neither_baseline_nor_loss(tiny):
    groups = random_groups(random.Random(2))
    with_failures = [Group([failed()]), *(Group([failed(), *g.episodes]) for g in groups)]
    plain, mixed = make_trainer(tiny()), make_trainer(tiny())
    learn(groups, Awaited(plain))
    metrics = learn(with_failures, Awaited(mixed))
    torch.testing.assert_close(gradients(mixed), gradients(plain), atol=0, rtol=0)
    assert "logprob_gap/max" not in metrics  # these turns carry no sampler log-probs


def test_gspo_sees_a_forked_episode_whole_though_its_rows_are_computed_apart(tiny):
    groups = random_groups(random.Random(0))
    episodes, advantages = episodes_of(groups), reference.grpo_advantages(groups)
    model, old = reference.load(tiny()), reference.load(tiny())
    adam = torch.optim.Adam(model.parameters(), lr=5e-3, eps=1e-3)
    for _ in range(3):
        adam.zero_grad()
        for member, advantage in zip(episodes, advantages, strict=True):
            new, before = (reference.score_episode(m, member)[0] for m in (model, old))
            ratio = (new - before.detach()).mean().exp()
            (-min(ratio * advantage, ratio.clamp(0.7, 1.3) * advantage) / len(episodes)).backward()
        adam.step()

    trainer = make_trainer(tiny(), UNCLIPPED, micro_batch_tokens=1)
    loss = {"loss": "gspo", "clip_low": 0.3, "clip_high": 0.3}
    metrics = learn(
        groups, Awaited(trainer), **loss, aggregation="seq-mean-token-mean", epochs_per_batch=3
    )

    torch.testing.assert_close(
        dict(trainer.weights()), dict(model.named_parameters()), atol=1e-5, rtol=0
    )
    assert 0 < metrics["policy/clip_fraction"] < 0.6
