"""PPO and GRPO, on the losses that language models are trained with."""

import math
from abc import abstractmethod

import numpy as np
import torch
from torch import Tensor

from agentic_rl.algorithms.advantages import discounted_sums, standardised
from agentic_rl.algorithms.losses import Clipped, PolicyLoss
from agentic_rl.core.batch import Columns
from agentic_rl.core.gap import gap_metrics
from agentic_rl.core.loop import Metrics
from agentic_rl.core.model import TokenOutputs
from agentic_rl.embodied.config import AlgorithmConfig, EmbodiedConfig
from agentic_rl.embodied.controller import Controller
from agentic_rl.embodied.methods.base import Method
from agentic_rl.embodied.optimizer import Adam, Ranks
from agentic_rl.embodied.policies.base import Observations
from agentic_rl.embodied.spaces import Array, Arrays
from agentic_rl.embodied.transitions import Transitions
from agentic_rl.errors import UserError

_FIGURES = ("policy/loss", "policy/entropy", "policy/clip_fraction")


def gae(data: Transitions, values: Array, final_values: Array, keys: AlgorithmConfig) -> Array:
    """Returns each row's advantage. Only a termination has no value after it."""
    rewards, discounts = data.discounted(keys.gamma, keys.reward_level)
    following = np.where(data.terminated, 0.0, data.following(values, final_values))
    deltas = keys.reward_scale * rewards.astype(np.float64) + discounts * following - values
    decays = np.where(data.is_last, 0.0, discounts * keys.gae_lambda)
    return discounted_sums(torch.from_numpy(deltas), torch.from_numpy(decays)).numpy()


class PolicyGradient(Method):
    def __init__(self, config: EmbodiedConfig, controller: Controller, ranks: Ranks) -> None:
        super().__init__(config, controller, ranks)
        objective = Clipped(self.keys.clip_low, self.keys.clip_high)
        self._loss = PolicyLoss(objective, entropy_coef=self.keys.entropy_coef)
        self.critic_adam: Adam | None = None

    @abstractmethod
    def estimate(self, data: Transitions) -> tuple[dict[str, Array], Metrics]:
        """Returns each row's `advantages` and `weights`, and any `returns` for a critic."""

    def learn(self, step: int, data: Transitions | None, generator: torch.Generator) -> Metrics:
        if not data:  # a batched simulator spent the whole step on resetting
            return {}
        if data.intervened.any():
            raise UserError(
                f"the environment replaced an action, which {self.keys.name} cannot learn from; "
                "use algorithm.name: rlpd"
            )
        gaps = self._gaps(data, step - 1)
        estimates, metrics = self.estimate(data)
        by_chunk, columns = self.keys.ratio_level == "chunk", self._columns(data, estimates)
        self._trains_policy = step > self.config.last_warmup_step
        (lr, critic_lr), count = self.learning_rates(step), self.keys.epochs_per_batch
        # Of equal sizes, as a small remainder would get a whole update's say.
        parts, terms = math.ceil(len(data) / self.keys.minibatch_size), []
        for epoch in range(count):
            for rows in torch.randperm(len(data), generator=generator).tensor_split(parts):
                for own in self.ranks.micro_batches(rows):
                    inputs = self.inputs(data.observations, own)
                    batch = columns[own.to(self.controller.device)]
                    terms += self._backward(inputs, batch, len(rows), by_chunk, epoch == count - 1)
                if self._trains_policy:
                    self.adam.step(lr)
                if self.critic_adam:
                    self.critic_adam.step(critic_lr)
        metrics |= self.means(_FIGURES, terms, parts) if self._trains_policy else {}
        metrics |= self.critic_adam.metrics("critic") if self.critic_adam else {}
        return metrics | gaps | self.adam.metrics("policy") | {"policy/lr": lr}

    def _columns(self, data: Transitions, estimates: dict[str, Array]) -> Columns:
        """All but `draws` and `returns` have a value for each ratio: [rows, 1] or [rows, chunk]."""
        executed, old = data.executed.astype(np.float32), data.logprobs * data.executed
        if self.keys.ratio_level == "chunk":
            old, shares = old.sum(1, keepdims=True), 1.0
        else:
            shares = executed / executed.sum(1).mean()
        arrays = estimates | {
            "advantages": estimates["advantages"][:, None],
            "weights": estimates["weights"][:, None] * shares,
            "old_logprobs": old,  # the sampler's, so that a ratio also corrects for staleness
            "executed": executed,
            "draws": data.draws,
        }
        return Columns(**{name: self.tensor(array) for name, array in arrays.items()})

    def _backward(
        self, inputs: Observations, batch: Columns, size: int, by_chunk: bool, measures: bool
    ) -> list[Tensor]:
        """Adds a micro-batch's gradient. If it `measures`, it returns its share of `_FIGURES`."""
        losses, figures = [], []
        if self._trains_policy:
            outputs = TokenOutputs(*self.policy.score(inputs, batch.draws))
            if by_chunk and self.policy.chunk > 1:
                outputs = TokenOutputs(
                    *((o * batch.executed).sum(1, keepdim=True) for o in outputs)
                )
            losses.append(((loss := self._loss(outputs, batch)) * batch.weights).sum())
            if measures:
                with torch.no_grad():
                    own = torch.stack([loss, *self._loss.diagnostics(outputs, batch).values()])
                    figures.append((own * batch.weights).sum((1, 2)) / size)
        if "returns" in batch:
            values = self.policy.value(inputs)
            losses.append(torch.nn.functional.mse_loss(values, batch.returns, reduction="sum") / 2)
        (sum(losses[1:], losses[0]) / size).backward()
        return figures

    def _gaps(self, data: Transitions, version: int) -> Metrics:
        """How far the samplers' log-probs are from these weights', where they had the same."""
        if not len(fresh := np.flatnonzero(data.version == version)):
            return {}

        def score(rows: Tensor) -> Tensor:
            own = fresh[rows.numpy()]
            inputs = self.inputs(data.observations, torch.from_numpy(own))
            return self.policy.score(inputs, self.tensor(data.draws[own])).logprobs

        ours = self.for_all((len(fresh), self.policy.chunk), score).cpu().numpy()
        return gap_metrics(torch.from_numpy((ours - data.logprobs[fresh])[data.executed[fresh]]))


class Ppo(PolicyGradient):
    def __init__(self, config: EmbodiedConfig, controller: Controller, ranks: Ranks) -> None:
        super().__init__(config, controller, ranks)
        if not self.critic_parameters:
            raise UserError("policy.path: ppo needs a value(), with its own layers in self.critic")
        self.critic_adam = Adam(self.critic_parameters, ranks, config.trainer.max_grad_norm)
        self.stored["critic_adam"] = self.critic_adam

    def estimate(self, data: Transitions) -> tuple[dict[str, Array], Metrics]:
        values = self._values(data.observations)
        advantages = gae(data, values, self._values(data.finals), self.keys)
        returns, error = advantages + values, advantages.var()
        metrics = {
            "critic/loss": float(np.square(advantages).mean() / 2),
            "critic/explained_variance": float(1 - error / max(returns.var(), 1e-8)),
        }
        advantages = (advantages - advantages.mean()) / (math.sqrt(error) + 1e-8)
        return {
            "advantages": advantages,
            "returns": returns,
            "weights": np.ones(len(data)),
        }, metrics

    def _values(self, seen: Arrays) -> Array:
        count = len(next(iter(seen.values())))
        values = self.for_all((count,), lambda rows: self.policy.value(self.inputs(seen, rows)))
        return values.cpu().numpy()


class Grpo(PolicyGradient):
    """GRPO for an action policy.

    Its data are whole episodes, group after group. Each weighs the same, however long.
    """

    def estimate(self, data: Transitions) -> tuple[dict[str, Array], Metrics]:
        episode = np.cumsum(data.is_last) - data.is_last
        groups = np.bincount(episode, data.rewards.sum(1)).reshape(-1, self.keys.group_size)
        advantages = np.array([standardised(group) for group in groups.astype(float).tolist()])
        lengths = np.bincount(episode)
        weights = (lengths.mean() / lengths)[episode]
        idle: Metrics = {"groups/without_signal": int((~advantages.any(1)).sum())}
        return {"advantages": advantages.ravel()[episode], "weights": weights}, idle
