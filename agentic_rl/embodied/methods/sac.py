"""SAC (arXiv 1812.05905), and RLPD (arXiv 2302.02948), which adds demonstrations to it."""

import copy
import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from agentic_rl.core.loop import Metrics
from agentic_rl.embodied.config import EmbodiedConfig
from agentic_rl.embodied.controller import Controller
from agentic_rl.embodied.methods.base import Method
from agentic_rl.embodied.methods.replay import NEXT, NOW, Replay, replay_rows
from agentic_rl.embodied.optimizer import Adam, Ranks, flattened
from agentic_rl.embodied.policies.base import Observations
from agentic_rl.embodied.policies.networks import Encoder, Mlp
from agentic_rl.embodied.spaces import Arrays, joined
from agentic_rl.embodied.transitions import Transitions
from agentic_rl.errors import UserError

_RLPD_CRITIC_UPDATES = 4  # for each of the policy's


class Batch(NamedTuple):
    now: Observations
    following: Observations
    actions: Tensor
    rewards: Tensor
    discounts: Tensor


class Critics(nn.Module):
    def __init__(self, config: EmbodiedConfig, controller: Controller) -> None:
        super().__init__()
        spaces, keys = controller.spaces, config.algorithm
        self.encoder = Encoder(spaces)
        sizes = [
            self.encoder.size + config.policy.chunk * spaces.action_size,
            *config.policy.hidden,
        ]
        # Without norms, actions that the demonstrations lack would get values without bound.
        heads = (
            Mlp([*sizes, 1], torch.relu_, layer_norm=keys.name == "rlpd")
            for _ in range(keys.critics)
        )
        self.heads = nn.ModuleList(heads)

    def forward(
        self, observations: Observations, actions: Tensor, heads: Iterable[int] | None = None
    ) -> Tensor:
        """Returns [batch, heads]."""
        inputs = torch.cat([self.encoder(observations), actions.flatten(1)], -1)
        chosen = self.heads if heads is None else (self.heads[n] for n in heads)
        return torch.cat([head(inputs) for head in chosen], -1)


class Sac(Method):
    def __init__(self, config: EmbodiedConfig, controller: Controller, ranks: Ranks) -> None:
        super().__init__(config, controller, ranks)
        self.critics = Critics(config, controller).to(controller.device)
        self.targets = copy.deepcopy(self.critics).requires_grad_(False)
        self._flat_targets = flattened(list(self.targets.parameters()))
        self.critic_adam = Adam(self.critics.parameters(), ranks, config.trainer.max_grad_norm)
        log_alpha = torch.tensor(math.log(self.keys.initial_alpha), device=controller.device)
        self.log_alpha = nn.Parameter(log_alpha)
        self._alpha_adam = Adam([self.log_alpha], ranks, None)
        self._target_entropy = -config.policy.chunk * controller.spaces.action_size
        self._is_rlpd = self.keys.name == "rlpd"
        self.replay, self.demonstrations = (Replay(self.keys.replay_size) for _ in range(2))
        self.stored |= {
            "critics": self,
            "critic_adam": self.critic_adam,
            "alpha_adam": self._alpha_adam,
            "replay": self.replay,
            "demonstrations": self.demonstrations,
        }

    def learn(self, step: int, data: Transitions | None, generator: torch.Generator) -> Metrics:
        if data:
            self.replay.add(rows := replay_rows(data, self.keys))
            if self._is_rlpd:
                self.demonstrations.add({name: own[data.intervened] for name, own in rows.items()})
        metrics: Metrics = {"replay/size": len(self.replay)}
        metrics |= {"replay/demonstrations": len(self.demonstrations)} if self._is_rlpd else {}
        count = len(data or ()) if (given := self.keys.updates_per_step) == "auto" else given
        if step <= self.config.last_warmup_step or not (count and len(self.replay)):
            return metrics
        (lr, critic_lr), every = self.learning_rates(step), _RLPD_CRITIC_UPDATES**self._is_rlpd
        critic_terms, policy_terms = [], []
        for update in range(count):
            batches = self._draw(generator)
            heads = torch.randperm(self.keys.critics, generator=generator)[:2].tolist()
            critic_terms += [self._critic_backward(batch, heads) for batch in batches]
            self.critic_adam.step(critic_lr)
            self._flat_targets.lerp_(self.critic_adam.flat, self.keys.tau)
            if update % every == 0:
                policy_terms += [self._policy_backward(batch) for batch in batches]
                self.adam.step(lr)
                self._alpha_adam.step(lr)
        return {
            **metrics,
            **self.means(("critic/loss", "critic/q"), critic_terms, count),
            **self.means(("policy/loss", "policy/entropy"), policy_terms, math.ceil(count / every)),
            **self.adam.metrics("policy"),
            **self.critic_adam.metrics("critic"),
            "alpha/skipped_updates": self._alpha_adam.metrics("alpha")["alpha/skipped_updates"],
            "policy/alpha": float(self.log_alpha.detach().exp()),
            "policy/lr": lr,
        }

    @torch.no_grad()
    def target(self, batch: Batch, heads: list[int]) -> Tensor:
        """Returns [batch]: what the critics are fitted to. RLPD leaves the entropy out."""
        sample = self.policy.sample(batch.following)
        value = self.targets(batch.following, sample.actions, heads).amin(-1)
        if not self._is_rlpd:
            value -= self.log_alpha.exp() * sample.logprobs.sum(-1)
        return batch.rewards.addcmul(batch.discounts, value)

    def state(self) -> dict[str, Tensor]:
        flats = (self.critic_adam.flat, self._flat_targets, self._alpha_adam.flat)
        return dict(zip(("critics", "targets", "log_alpha"), flats, strict=True))

    def load(self, state: dict[str, Tensor]) -> None:
        for name, own in self.state().items():
            own.copy_(state[name])

    def _critic_backward(self, batch: Batch, heads: list[int]) -> Tensor:
        values, size = self.critics(batch.now, batch.actions), self.keys.minibatch_size
        loss = (values - self.target(batch, heads)[:, None]).square().sum() / (2 * size)
        loss.backward()
        return torch.stack([loss.detach(), values.detach().sum() / (size * self.keys.critics)])

    def _policy_backward(self, batch: Batch) -> Tensor:
        sample, size = self.policy.sample(batch.now), self.keys.minibatch_size
        if not sample.actions.requires_grad:
            raise UserError("policy.path: sac needs gradients to pass through sample()'s actions")
        values = self.critics(batch.now, sample.actions)
        value = (values.mean(-1) if self._is_rlpd else values.amin(-1)).sum() / size
        entropy = sample.logprobs.sum() / -size
        loss = -value - self.log_alpha.detach().exp() * entropy
        loss.backward(inputs=self.adam.parameters)  # which spares the critics' own gradients
        assert self.log_alpha.grad is not None
        self.log_alpha.grad += entropy.detach() - self._target_entropy * len(values) / size
        return torch.stack([loss.detach(), entropy.detach()])

    def _draw(self, generator: torch.Generator) -> list[Batch]:
        """Returns this rank's micro-batches. Half of all rows are demonstrations, if any exist."""
        size = self.keys.minibatch_size
        shown = size // 2 if len(self.demonstrations) else 0
        index = torch.randint(len(self.replay), (size,), generator=generator)
        if shown:
            index[:shown] = torch.randint(len(self.demonstrations), (shown,), generator=generator)
        batches = []
        for own in self.ranks.micro_batches(torch.arange(size)):
            places, is_shown = index[own].numpy(), own.numpy() < shown
            rows = self.replay.rows(places[~is_shown])
            rows = joined([self.demonstrations.rows(places[is_shown]), rows]) if shown else rows
            batches.append(self.batch(rows))
        return batches

    def batch(self, rows: Arrays) -> Batch:
        def seen(prefix: str) -> Observations:
            own = {k.removeprefix(prefix): v for k, v in rows.items() if k.startswith(prefix)}
            return self.controller.inputs(own)

        rest = (self.tensor(rows[name]) for name in ("actions", "rewards", "discounts"))
        return Batch(seen(NOW), seen(NEXT), *rest)
