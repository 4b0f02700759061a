import copy
import math

import numpy as np
import pytest
import torch
from torch.distributions import Normal

from agentic_rl.embodied import Sample
from agentic_rl.embodied.methods.cloning import in_chunks
from agentic_rl.embodied.methods.policy_gradient import gae
from agentic_rl.embodied.methods.replay import Replay, replay_rows
from agentic_rl.embodied.optimizer import Adam, Ranks
from tests.support.embodied import FILE, config_of, started


def counted(terminates, decisions, **values):
    """One environment's rows. Its episodes have the rewards 1, 2 and 3."""
    keys = {"env__count": 1, "env__decisions_per_step": decisions, "algorithm__gamma": 0.5}
    config = config_of("Counter", {"terminates": terminates}, **keys | values)
    worker, rank = started(config)
    return config.algorithm, rank.method, worker.collect(rank.weights(0), 0, False).transitions


@pytest.mark.parametrize(
    ("terminates", "expected"), [(False, [2.25, 5, 8, -1]), (True, [1, 0, -12, -1])]
)
def test_gae_by_hand(terminates, expected):
    """The deltas are 1, 3, 8 (or -12, with no value after it) and -1; each decays by a quarter."""
    keys, _, data = counted(terminates, 4, algorithm__gae_lambda=0.5)
    values, finals = np.array([3.25, 6.5, 15, 7]), np.array([40.0, 10])
    assert gae(data, values, finals, keys).tolist() == expected


@pytest.mark.parametrize(
    ("level", "rewards", "discounts"),
    [("action", [2, 3], [0.25, 0.5]), ("chunk", [3, 3], [0.5, 0.5])],
)
def test_a_chunks_reward_and_discount_by_hand(level, rewards, discounts):
    keys, _, data = counted(False, 2, policy__chunk=2)
    assert [own.tolist() for own in data.discounted(keys.gamma, level)] == [rewards, discounts]


@pytest.mark.parametrize(
    ("name", "terminates", "expected"),
    [
        ("sac", False, [6.5, 12.5, 18.5, 6.5]),
        ("sac", True, [6.5, 12.5, 3, 6.5]),
        ("rlpd", False, [6, 12, 18, 6]),
    ],
)
def test_sacs_targets_by_hand(name, terminates, expected):
    """The lower critic gives ten times the next state, and the entropy's term is 0.25 * 4."""
    values = {"algorithm__name": name, "algorithm__initial_alpha": 0.25, "policy__normalize": False}
    keys, sac, data = counted(terminates, 4, **values)
    sac.policy.sample = lambda _: Sample(torch.zeros(4, 1, 1), torch.full((4, 1), -4.0), None)
    for head, factor in zip(sac.targets.heads, (30, 10), strict=True):
        head.forward = lambda inputs, factor=factor: factor * inputs[:, :1]
    assert sac.target(sac.batch(replay_rows(data, keys)), [0, 1]).tolist() == pytest.approx(
        expected
    )


def test_sacs_update_is_the_papers():
    values = {
        "algorithm__updates_per_step": 1,
        "algorithm__minibatch_size": 8,
        "algorithm__tau": 0.25,
    }
    _, sac, data = counted(False, 6, algorithm__name="sac", trainer__max_grad_norm=None, **values)
    policy, critics, targets = copy.deepcopy((sac.policy, sac.critics, sac.targets))
    torch.manual_seed(1)
    sac.learn(1, data, torch.Generator().manual_seed(0))

    [batch] = sac._draw(torch.Generator().manual_seed(0))
    torch.manual_seed(1)
    with torch.no_grad():
        after = policy.sample(batch.following)
        soft = targets(batch.following, after.actions).min(1).values - after.logprobs[:, 0]
    errors = critics(batch.now, batch.actions) - (batch.rewards + 0.5 * soft)[:, None]
    descend(critics, errors.square().mean(0).sum() / 2)
    now = policy.sample(batch.now)
    descend(policy, (now.logprobs[:, 0] - critics(batch.now, now.actions).min(1).values).mean())
    torch.testing.assert_close(sac.policy.state_dict(), policy.state_dict(), atol=1e-6, rtol=0)
    torch.testing.assert_close(sac.critics.state_dict(), critics.state_dict(), atol=1e-6, rtol=0)
    averaged = {k: v.lerp(critics.state_dict()[k], 0.25) for k, v in targets.state_dict().items()}
    torch.testing.assert_close(sac.targets.state_dict(), averaged, atol=1e-6, rtol=0)
    assert -now.logprobs.mean() > -1  # more entropy than its target, so alpha falls
    assert sac.log_alpha.item() == pytest.approx(-3e-4)


def descend(module, loss):
    module.zero_grad()
    loss.backward()
    torch.optim.Adam(module.parameters(), 3e-4, foreach=False).step()


@pytest.mark.parametrize("level", ["chunk", "action"])
def test_ppos_gradient_is_the_papers_over_executed_actions(level):
    values = {"algorithm__ratio_level": level, "algorithm__epochs_per_batch": 1}
    _, ppo, data = counted(False, 8, policy__chunk=2, trainer__micro_batch_size=3, **values)
    data.logprobs[:] += np.random.default_rng(0).normal(0, 0.3, (8, 2)).astype(np.float32)
    policy, advantages = (
        copy.deepcopy(ppo.policy),
        torch.tensor(ppo.estimate(data)[0]["advantages"]),
    )
    ppo.adam.step = lambda lr: None
    metrics = ppo.learn(1, data, torch.Generator())

    seen, mask = ppo.controller.inputs(data.observations), torch.tensor(data.executed)
    new = Normal(policy.act(seen), policy.log_std.exp()).log_prob(torch.tensor(data.draws)).sum(-1)
    change = (new - torch.tensor(data.logprobs)) * mask
    ratio = (change.sum(1) if level == "chunk" else change[mask]).exp()
    advantages = advantages if level == "chunk" else advantages[:, None].expand(8, 2)[mask]
    loss = -torch.minimum(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean()
    expected = torch.autograd.grad(loss, [policy.log_std, *policy.head.parameters()])
    torch.testing.assert_close([own.grad for own in ppo.adam.parameters], list(expected))
    assert metrics["policy/loss"] == pytest.approx(loss.item(), abs=1e-6)
    assert 0 < metrics["policy/clip_fraction"] < 1


def test_grpo_compares_a_groups_episodes_and_weighs_them_equally():
    keys = {
        "env__path": None,
        "env__id": "CartPole-v1",
        "env__count": 4,
        "algorithm__group_size": 2,
    }
    worker, rank = started(config_of(algorithm__name="grpo", **keys))
    found = worker.play(rank.weights(0), 0, [7, 7, 8, 8], "train")
    estimates, _ = rank.method.estimate(data := found.transitions)
    lengths = np.array([own.length for own in found.episodes])
    firsts = np.cumsum(lengths) - lengths
    states = data.observations["state"][firsts].tolist()
    assert states[0] == states[1] != states[2] == states[3]
    signs = np.sign(lengths - lengths[[1, 0, 3, 2]])
    assert signs.any()
    assert estimates["advantages"][firsts] == pytest.approx(signs / math.sqrt(2), abs=1e-5)
    assert np.add.reduceat(estimates["weights"], firsts) == pytest.approx([lengths.mean()] * 4)


def test_adam_is_torchs_and_skips_a_gradient_that_is_not_finite():
    torch.manual_seed(0)
    ours = torch.nn.Linear(3, 2)
    theirs = copy.deepcopy(ours)
    adam, reference = (
        Adam(ours.parameters(), Ranks(), 0.5),
        torch.optim.Adam(theirs.parameters(), 0.1),
    )
    for scale in (1, math.nan, 0.01, 5):
        x = scale * torch.randn(4, 3)
        ours(x).square().sum().backward()
        adam.step(0.1)
        if math.isfinite(scale):
            reference.zero_grad()
            theirs(x).square().sum().backward()
            torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
            reference.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert adam.metrics("policy")["policy/skipped_updates"] == 1


def test_the_replay_buffer_keeps_the_newest_rows_across_a_save():
    first, second = Replay(4), Replay(4)
    first.add({"rewards": np.arange(6)})
    second.load(first.state())
    second.add({"rewards": np.array([6])})
    assert second.rows(np.arange(len(second)))["rewards"].tolist() == [4, 5, 6, 3]


def test_single_actions_regroup_into_the_chunks_that_a_worker_would_give():
    chunks, expected = in_chunks(counted(True, 6)[2], 2), counted(True, 4, policy__chunk=2)[2]
    for name in ("observations", "finals", "rewards", "executed", "terminated", "is_last"):
        np.testing.assert_equal(getattr(chunks, name), getattr(expected, name))


def test_half_of_rlpds_batch_is_demonstrations_and_interventions():
    keys = {"demonstrations__path": f"{FILE}:expert", "env__decisions_per_step": 10}
    worker, rank = started(config_of(options={"helped": True}, algorithm__name="rlpd", **keys))
    rank.demonstrate([worker.play(None, 0, [0, 1, 2], "demonstrate").transitions])
    rank.controller.statistics = None
    metrics = rank.learn(1, [worker.collect(None, 0, True).transitions])
    assert (metrics["replay/size"], metrics["replay/demonstrations"]) == (20, 40)
    [batch] = rank.method._draw(torch.Generator())
    is_experts = ((-5 * batch.now["state"]).clamp(-1, 1) - batch.actions[:, 0]).abs().amax(1) < 1e-5
    assert is_experts[:128].all()
    assert 0.3 < is_experts[128:].float().mean() < 0.7
