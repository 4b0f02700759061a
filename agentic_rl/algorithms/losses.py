"""The policy's loss for each token: objectives, the KL penalty, and each token's weight."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor

from agentic_rl.algorithms.config import Aggregation
from agentic_rl.core.batch import Columns
from agentic_rl.core.model import DistilledOutputs, TokenOutputs
from agentic_rl.errors import UserError

MAX_LOG_RATIO = 20.0  # keeps exp() finite
KlEstimator = Literal["k1", "k2", "k3"]

_MAX_K3 = 10.0
_MAX_ERROR = 0.2


class Objective:
    def __call__(self, outputs: TokenOutputs, columns: Columns) -> Tensor:
        raise NotImplementedError

    def has_gradient(self, columns: Columns) -> Tensor:
        """False where the loss is zero whatever the model outputs, so the row may be skipped."""
        return columns.advantages != 0

    def is_clipped(self, outputs: TokenOutputs, columns: Columns) -> Tensor:
        return torch.zeros_like(outputs.logprobs, dtype=torch.bool)


class ImportanceSampling(Objective):
    def __call__(self, outputs: TokenOutputs, columns: Columns) -> Tensor:
        return -log_ratio(outputs, columns).exp() * columns.advantages


@dataclass(frozen=True)
class Clipped(Objective):
    """PPO's (arXiv 1707.06347). `dual` also bounds a negative advantage's pull (1912.09729)."""

    low: float = 0.2
    high: float = 0.2
    dual: float | None = None

    def __call__(self, outputs: TokenOutputs, columns: Columns) -> Tensor:
        ratio, advantages = self._ratio(outputs, columns), columns.advantages
        clipped = ratio.clamp(1 - self.low, 1 + self.high)
        loss = torch.maximum(-ratio * advantages, -clipped * advantages)
        if self.dual is None:
            return loss
        return torch.where(advantages < 0, torch.minimum(loss, -self.dual * advantages), loss)

    def is_clipped(self, outputs: TokenOutputs, columns: Columns) -> Tensor:
        return self(outputs, columns) != -self._ratio(outputs, columns) * columns.advantages

    def _ratio(self, outputs: TokenOutputs, columns: Columns) -> Tensor:
        return log_ratio(outputs, columns).exp()


class SequenceClipped(Clipped):
    """GSPO's (arXiv 2507.18071): an episode's tokens all have its geometric mean ratio."""

    def _ratio(self, outputs: TokenOutputs, columns: Columns) -> Tensor:
        if "episode_log_ratio" in columns:
            mean = columns.episode_log_ratio
        else:
            mean = episode_mean(log_ratio(outputs, columns).detach(), columns.episode)
        return (mean + (outputs.logprobs - outputs.logprobs.detach())).exp()


@dataclass(frozen=True)
class Cispo(Objective):
    """The weight is clipped and not the update, so no token loses its gradient (2506.13585)."""

    low: float = 1.0
    high: float = 3.0

    def __call__(self, outputs: TokenOutputs, columns: Columns) -> Tensor:
        weight = log_ratio(outputs, columns).detach().exp().clamp(1 - self.low, 1 + self.high)
        return -weight * columns.advantages * outputs.logprobs

    def is_clipped(self, outputs: TokenOutputs, columns: Columns) -> Tensor:
        ratio = log_ratio(outputs, columns).exp()
        return (ratio < 1 - self.low) | (ratio > 1 + self.high)


class CrossEntropy(Objective):
    """The advantage is its weight."""

    def __call__(self, outputs: TokenOutputs, columns: Columns) -> Tensor:
        return -columns.advantages * outputs.logprobs


class Divergence(Objective):
    """The divergence from the teacher over the whole vocabulary, weighted by the advantage."""

    def __call__(self, outputs: TokenOutputs | DistilledOutputs, columns: Columns) -> Tensor:
        if not len(outputs.logprobs):  # every row was dropped, so no teacher was asked
            return outputs.logprobs
        assert isinstance(outputs, DistilledOutputs)
        return columns.advantages * outputs.divergence


@dataclass(frozen=True)
class CustomObjective(Objective):
    function: Callable[[TokenOutputs, Columns], Tensor]

    def __call__(self, outputs: TokenOutputs, columns: Columns) -> Tensor:
        loss = self.function(outputs, columns | {"old_logprobs": old_logprobs(outputs, columns)})
        if not isinstance(loss, Tensor) or loss.shape != outputs.logprobs.shape:
            raise UserError("algorithm.loss must return a tensor with a loss for each token")
        return loss

    def has_gradient(self, columns: Columns) -> Tensor:
        return torch.ones_like(columns.episode, dtype=torch.bool)


def old_logprobs(outputs: TokenOutputs, columns: Columns) -> Tensor:
    """Returns each action token's log-prob under the old policy.

    Without the column, this is the batch's only update: the old policy is the current one.
    """
    return columns.old_logprobs if "old_logprobs" in columns else outputs.logprobs.detach()


def log_ratio(outputs: TokenOutputs, columns: Columns) -> Tensor:
    return (outputs.logprobs - old_logprobs(outputs, columns)).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)


def episode_mean(values: Tensor, episode: Tensor) -> Tensor:
    """Returns for each token the mean of `values` over its episode.

    An episode's tokens stand together, which spares a device any search.
    """
    run = (episode != episode.roll(1)).cumsum(0)
    zeros = values.new_zeros(len(values) + 1)
    counts = zeros.index_add(0, run, torch.ones_like(values))
    return zeros.index_add(0, run, values)[run] / counts[run]


def kl_estimate(logprobs: Tensor, reference_logprobs: Tensor, estimator: KlEstimator) -> Tensor:
    """KL(policy || reference), estimated at each sampled token."""
    log_ratio = (logprobs - reference_logprobs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    match estimator:
        case "k1":
            return log_ratio
        case "k2":
            return log_ratio.square() / 2
        case "k3":
            return (torch.expm1(-log_ratio) + log_ratio).clamp(max=_MAX_K3)


@dataclass
class KlControl:
    coef: float = 0.0
    estimator: KlEstimator = "k3"
    in_reward: bool = False  # or else in the loss
    target: float | None = None  # for a token; None keeps the coefficient fixed
    horizon: int = 10_000  # episodes

    def adapt(self, kl: float, episodes: int) -> None:
        """The controller of arXiv 1909.08593. A huge step counts as one horizon."""
        if self.target and math.isfinite(kl):
            error = max(-_MAX_ERROR, min(kl / self.target - 1, _MAX_ERROR))
            self.coef *= 1 + error * min(1, episodes / self.horizon)


@dataclass(frozen=True)
class PolicyLoss:
    objective: Objective = field(default_factory=Clipped)
    kl_coef: float = 0.0
    kl_estimator: KlEstimator = "k3"
    entropy_coef: float = 0.0

    def __call__(self, outputs: TokenOutputs, columns: Columns) -> Tensor:
        loss = self.objective(outputs, columns)
        if self.kl_coef:
            loss = loss + self.kl_coef * self._kl(outputs, columns)
        if self.entropy_coef:
            loss = loss - self.entropy_coef * outputs.entropy
        return loss

    def has_gradient(self, columns: Columns) -> Tensor:
        """False for a token whose every loss term is zero, whatever the model outputs."""
        return self.objective.has_gradient(columns) | bool(self.kl_coef or self.entropy_coef)

    def diagnostics(self, outputs: TokenOutputs, columns: Columns) -> dict[str, Tensor]:
        """Values for each token, whose means are worth logging."""
        clipped = self.objective.is_clipped(outputs, columns)
        values = {"entropy": outputs.entropy, "clip_fraction": clipped.float()}
        if self.kl_coef:
            values["kl"] = self._kl(outputs, columns)
        return values

    def _kl(self, outputs: TokenOutputs, columns: Columns) -> Tensor:
        return kl_estimate(outputs.logprobs, columns.reference_logprobs, self.kl_estimator)


def units_of_mean(episode: Tensor, aggregation: Aggregation) -> int:
    """How many things `loss_weights` takes the mean over: tokens, or else episodes."""
    return len(episode if aggregation == "token-mean" else episode.unique_consecutive())


def loss_weights(episode: Tensor, aggregation: Aggregation, nominal_length: int = 1) -> Tensor:
    """`episode` names the episode of every action token of one optimizer update.

    A "sequence" is a whole episode, however many rows it takes. Its tokens stand together.
    """
    _, lengths = episode.unique_consecutive(return_counts=True)
    ones = torch.ones(len(episode))
    match aggregation:
        case "token-mean":
            return ones / len(episode)
        case "seq-mean-token-mean":
            return ones / (lengths.repeat_interleave(lengths) * len(lengths))
        case "seq-mean-token-sum":
            return ones / len(lengths)
        case "seq-mean-token-sum-norm":
            return ones / (len(lengths) * nominal_length)
