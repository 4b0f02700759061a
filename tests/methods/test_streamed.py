"""A step that is trained in parts, against the same step trained at once."""

import asyncio
import random
from dataclasses import replace

import numpy as np
import pytest

from agentic_rl.core.episode import Group
from agentic_rl.core.model import Roles
from agentic_rl.methods.grpo import Dapo, Grpo
from tests.support.episodes import failed, random_groups
from tests.support.jobs import make_config, make_method
from tests.support.local import Awaited, gradients, make_frozen, make_trainer


def step_groups():
    rng = random.Random(0)

    def sampled(episode):
        def logprobs(turn):
            return [rng.uniform(-7, -5) for _ in turn.sampled_ids]

        return replace(episode, turns=[replace(t, logprobs=logprobs(t)) for t in episode.turns])

    groups = [list(map(sampled, group.episodes)) for group in random_groups(rng, groups=5)]
    groups[1] = [replace(episode, reward=1.0) for episode in groups[1]]
    groups[3].insert(1, failed())
    return list(map(Group, groups))


class Noting(Awaited):
    async def step(self, lr, denominator=1.0):
        self.gradient = {name: g / denominator for name, g in gradients(self.model).items()}
        return self.model.step(lr, denominator)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "algorithm", "correction", "backend"),
    [
        ("grpo", {"kl_coef": 0.1, "kl_target": 0.01, "entropy_coef": 0.01}, {}, "megatron"),
        ("gspo", {}, {"mode": "mask", "low": 0.7}, "megatron"),
        ("dapo", {"kl_coef": 0.1, "kl_in": "reward", "overlong_share": 0.9}, {}, "megatron"),
        ("dr_grpo", {}, {"mode": "truncate"}, "hf"),
    ],
)
def test_parts_in_any_order_give_the_whole_steps_update(tiny, name, algorithm, correction, backend):
    groups = step_groups()

    def learned(*parts):
        keys = {"correction": correction, "rollout": {"max_new_tokens": 5}}
        method, policy = (
            make_method(name, None, algorithm, **keys),
            make_trainer(tiny(), backend=backend),
        )
        roles = Roles({"policy": Noting(policy), "reference": Awaited(make_frozen(tiny(seed=1)))})
        assert method.can_stream(method.config)
        for places in parts:
            asyncio.run(method.accumulate({place: groups[place] for place in places}, roles))
            policy.offload(keep_weights=False)  # as it must while samplers are replaced
            policy.restore()
        return asyncio.run(method.learn(groups, roles)), roles.policy.gradient, method.state_dict()

    whole, gradient, state = learned()
    streamed, summed, streamed_state = learned([3], [1], [0, 4], [2])

    for key, expected in gradient.items():
        assert (summed[key] - expected).norm() <= 1e-5 * expected.norm(), key
    for sharing in ("tokens/computed", "tokens/sharing"):
        del whole.metrics[sharing], streamed.metrics[sharing]
    assert streamed.metrics == pytest.approx(whole.metrics, rel=1e-4, abs=1e-7)
    assert streamed_state == pytest.approx(state)
    for episode in range(16):
        own, expected = (each.advantages.of_episode(episode) for each in (streamed, whole))
        assert own.keys() == expected.keys()
        for turn in own:
            np.testing.assert_allclose(own[turn], expected[turn], atol=1e-5)


class Whitening:
    async def estimate(self, experience, roles):
        advantages, metrics = await super().estimate(experience, roles)
        return advantages / advantages.std(), metrics


class Whitened(Whitening, Grpo):
    pass


def test_a_method_that_may_read_the_whole_step_waits_for_it():
    assert (Dapo.is_groupwise, Whitened.is_groupwise) == (True, False)
    for keys in ({"name": "reinforce_pp"}, {"name": "ppo"}, {"updates_per_batch": 2}):
        config = make_config(algorithm=keys)
        assert not config.method.can_stream(config)
