import math

import numpy as np
import pytest
import torch
from torch.distributions import Categorical, Normal, TanhTransform, TransformedDistribution

from agentic_rl.embodied.config import PolicyConfig
from agentic_rl.embodied.controller import Statistics
from agentic_rl.embodied.policies.choice import make_policy
from agentic_rl.embodied.spaces import Part, Spaces

PARTS = (Part((), "numbers", (3,)),)
BOX = Spaces(PARTS, low=(-1, -1), high=(1, 1), action_shape=(2,))


def made(spaces=BOX, is_off_policy=False, rows=64, **keys):
    torch.manual_seed(0)
    policy = make_policy(PolicyConfig(chunk=2, **keys), spaces, is_off_policy=is_off_policy)
    for own in policy.parameters():
        own.data += 0.1 * torch.randn_like(own)
    return policy.requires_grad_(False), {"state": torch.randn(rows, 3)}


def test_a_gaussians_log_probs_are_torchs():
    policy, seen = made()
    sample, normal = policy.sample(seen), Normal(policy.act(seen), policy.log_std.exp())
    expected = normal.log_prob(sample.actions).sum(-1)
    torch.testing.assert_close(sample.logprobs, expected)
    torch.testing.assert_close(
        tuple(policy.score(seen, sample.draws)), (expected, normal.entropy().sum(-1))
    )


def test_choices_are_drawn_as_they_are_scored():
    policy, seen = made(Spaces(PARTS, choices=3), rows=1)
    seen = {"state": seen["state"].expand(20_000, 3)}
    sample, reference = policy.sample(seen), Categorical(logits=policy(seen))
    expected = reference.log_prob(sample.actions[..., 0])
    torch.testing.assert_close(sample.logprobs, expected)
    torch.testing.assert_close(
        tuple(policy.score(seen, sample.draws)), (expected, reference.entropy())
    )
    shares = sample.actions[:, 0, 0].bincount() / 20_000
    torch.testing.assert_close(shares, reference.probs[0, 0], atol=0.015, rtol=0)


def test_a_squashed_gaussians_log_probs_are_torchs():
    policy, seen = made(is_off_policy=True)
    sample, (mean, log_std) = policy.sample(seen), policy(seen)
    normal = Normal(mean.double(), log_std.double().exp())
    expected = TransformedDistribution(normal, TanhTransform()).log_prob(
        sample.draws.double().tanh()
    )
    torch.testing.assert_close(sample.logprobs, expected.sum(-1).float())


def with_constant_velocity(policy, velocity):
    policy.expert.velocity.layers[-1].weight.zero_()
    policy.expert.velocity.layers[-1].bias.fill_(velocity)


def test_flow_sde_by_hand():
    policy, seen = made(kind="flow")
    with_constant_velocity(policy, 2.0)
    sample = policy.sample(seen)
    before, after, time = sample.draws.unbind(1)
    # Time, standard deviation, and the mean as a * x + b.
    for at, std, a, b in [
        (1.0, 0.5, 7 / 8, -1 / 2),
        (0.75, math.sqrt(3) / 4, 7 / 8, -9 / 16),
        (0.5, 0.25, 15 / 16, -9 / 16),
        (0.25, math.sqrt(3) / 12, 23 / 24, -9 / 16),
    ]:
        rows = time[:, 0, 0] == at
        assert rows.any()
        expected = Normal(a * before[rows] + b, std).log_prob(after[rows]).sum(-1)
        torch.testing.assert_close(sample.logprobs[rows], expected)
        torch.testing.assert_close(sample.actions[rows], after[rows] - 2 * (at - 0.25))
    torch.testing.assert_close(policy.score(seen, sample.draws).logprobs, sample.logprobs)
    assert policy.act(seen).unique().tolist() == [-2]


def test_flow_noise_by_hand():
    policy, seen = made(kind="flow", flow_method="noise")
    with_constant_velocity(policy, 2.0)
    for own in policy.expert.noise.layers[-1].parameters():
        own.zero_()
    sample = policy.sample(seen)
    chain = sample.draws
    steps = Normal(chain[:, :-1] - 0.5, 0.08 * math.sqrt(2)).log_prob(chain[:, 1:]).sum((1, 3))
    expected = (Normal(0, 1).log_prob(chain[:, 0]).sum(-1) + steps) / 5
    torch.testing.assert_close(sample.logprobs, expected)
    torch.testing.assert_close(policy.score(seen, chain).logprobs, expected)
    assert torch.equal(sample.actions, chain[:, -1])


def test_a_large_batch_is_computed_as_a_small_one_is():
    policy, seen = made(is_off_policy=True, rows=256, hidden=(128, 128))
    torch.testing.assert_close(policy.act(seen)[:4], policy.act({"state": seen["state"][:4]}))


def test_running_statistics_are_those_of_all_the_states():
    states = np.random.default_rng(0).normal([5, -2], [3, 0.1], (100, 2)).astype(np.float32)
    states[:30] += 1
    statistics = Statistics(2)
    for part in np.split(states, [30, 35]):
        statistics.add(part)
    assert statistics.mean.numpy() == pytest.approx(states.mean(0), rel=1e-5)
    assert statistics.variance.numpy() == pytest.approx(states.var(0), rel=1e-5)
