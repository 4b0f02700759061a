import asyncio
from dataclasses import replace

import pytest
import torch
from transformers import AutoModel

from agentic_rl.core.episode import Group
from agentic_rl.core.model import Roles
from tests.support.episodes import episode, turn
from tests.support.jobs import make_method
from tests.support.local import Awaited, gradients, make_trainer

ROWS = [([5, 6], [7, 8]), ([5, 6], [9, 10]), ([11], [12, 13]), ([11], [14, 15])]
REWARDS = [1.0, 0.0, 0.5, 0.5]
EPISODES = [episode(turn(*row), reward=r) for row, r in zip(ROWS, REWARDS, strict=True)]
GROUPS = [Group(EPISODES[:2]), Group(EPISODES[2:])]


@pytest.fixture
def roles(tiny):
    critic = make_trainer(tiny("qwen3"), {"max_grad_norm": None}, critic=True)
    return Roles({"policy": Awaited(make_trainer(tiny("qwen3"))), "critic": Awaited(critic)})


def ppo(idle_steps=0, **keys):
    critic = {"lr": 1e-3, "updates_per_batch": 1, "epochs_per_batch": 1, "warmup_steps": idle_steps}
    trainer = {"lr": 1e-3, "warmup_steps": 2}
    return make_method("ppo", algorithm=keys, critic=critic, trainer=trainer, run={"steps": 30})


@pytest.mark.parametrize(("options", "lam"), [({}, 0.95), ({"adaptive_lambda_alpha": 2.0}, 0.75)])
def test_one_step_equals_plain_transformers(tiny, roles, options, lam):
    body = AutoModel.from_pretrained(tiny("qwen3"))
    head = dict(roles["critic"].model.weights())["score.weight"].clone().requires_grad_()
    hidden = [body(torch.tensor([a + b])).last_hidden_state[0, len(a) - 1 : -1] for a, b in ROWS]
    values, returns = torch.stack(hidden) @ head[0], torch.tensor(REWARDS)[:, None].expand(4, 2)
    ((values - returns).square().mean() / 2).backward()
    last = returns[:, 1] - values[:, 1]
    raw = torch.stack([values[:, 1] - values[:, 0] + lam * last, last], dim=1).flatten().detach()

    metrics = asyncio.run(ppo(**options).learn(GROUPS, roles)).metrics

    expected = {f"model.{name}": parameter.grad for name, parameter in body.named_parameters()}
    expected["score.weight"] = head.grad
    torch.testing.assert_close(gradients(roles["critic"].model), expected, atol=1e-5, rtol=0)
    # Standardised over the whole step, though the group of equal rewards trains only the critic.
    advantages = roles.policy.calls[0][1].columns.advantages
    torch.testing.assert_close(advantages, ((raw - raw.mean()) / raw.std(correction=0))[:4])
    explained = 1 - (returns - values).var() / returns.var()
    assert metrics["critic/explained_variance"] == pytest.approx(explained.item(), abs=1e-5)


def test_warm_up_fits_the_critic_and_leaves_the_policy(roles):
    method = ppo(idle_steps=20)
    steps = [asyncio.run(method.learn(GROUPS, roles)).metrics for _ in range(20)]
    assert steps[-1]["critic/loss"] < steps[0]["critic/loss"] / 2
    assert {call[0] for call in roles.policy.calls} == {"score"}
    asyncio.run(method.learn(GROUPS, roles))
    assert roles.policy.calls[-1] == ("step", 5e-4)


@pytest.mark.parametrize(("second", "trained"), [((0.3, 0.3), 0), ((0.3, 0.1), 4), ((0.4, 0.3), 4)])
def test_rewards_that_differ_by_rounding_leave_the_policy(roles, second, trained):
    earned = [(0.1 + 0.2, 0.1 + 0.2), second]  # in all, and at the turn
    episodes = [
        episode(replace(turn(*row), reward=early), reward=total)
        for row, (total, early) in zip(ROWS, earned, strict=False)
    ]
    assert asyncio.run(ppo().learn([Group(episodes)], roles)).metrics["tokens/trained"] == trained
