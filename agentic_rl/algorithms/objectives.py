"""What a policy is pushed towards: a loss for each token, before any regulariser."""

from dataclasses import dataclass

import torch
from torch import Tensor

from agentic_rl.core.batch import Columns
from agentic_rl.core.model import DistilledOutputs, TokenOutputs

MAX_LOG_RATIO = 20.0  # keeps exp() finite


class Objective:
    def __call__(self, outputs: TokenOutputs, columns: Columns) -> Tensor:
        raise NotImplementedError

    def has_gradient(self, columns: Columns) -> Tensor:
        """False where the loss is zero whatever the model outputs, so the row may be skipped."""
        return _advantages(columns) != 0

    def is_clipped(self, outputs: TokenOutputs, columns: Columns) -> Tensor:
        return torch.zeros_like(outputs.logprobs, dtype=torch.bool)


class ImportanceSampling(Objective):
    def __call__(self, outputs: TokenOutputs, columns: Columns) -> Tensor:
        return -log_ratio(outputs, columns).exp() * _advantages(columns)


@dataclass(frozen=True)
class Clipped(Objective):
    """PPO's (arXiv 1707.06347). `dual` also bounds a negative advantage's pull (1912.09729)."""

    low: float = 0.2
    high: float = 0.2
    dual: float | None = None

    def __call__(self, outputs: TokenOutputs, columns: Columns) -> Tensor:
        ratio, advantages = self._ratio(outputs, columns), _advantages(columns)
        clipped = ratio.clamp(1 - self.low, 1 + self.high)
        loss = torch.maximum(-ratio * advantages, -clipped * advantages)
        if self.dual is None:
            return loss
        return torch.where(advantages < 0, torch.minimum(loss, -self.dual * advantages), loss)

    def is_clipped(self, outputs: TokenOutputs, columns: Columns) -> Tensor:
        return self(outputs, columns) != -self._ratio(outputs, columns) * _advantages(columns)

    def _ratio(self, outputs: TokenOutputs, columns: Columns) -> Tensor:
        return log_ratio(outputs, columns).exp()


class SequenceClipped(Clipped):
    """GSPO's (arXiv 2507.18071): an episode's tokens all have its geometric mean ratio."""

    def _ratio(self, outputs: TokenOutputs, columns: Columns) -> Tensor:
        mean = columns.episode_log_ratio
        if mean is None:
            mean = episode_mean(log_ratio(outputs, columns).detach(), columns.episode)
        return (mean + (outputs.logprobs - outputs.logprobs.detach())).exp()


@dataclass(frozen=True)
class Cispo(Objective):
    """The weight is clipped and not the update, so no token loses its gradient (2506.13585)."""

    low: float = 1.0
    high: float = 3.0

    def __call__(self, outputs: TokenOutputs, columns: Columns) -> Tensor:
        weight = log_ratio(outputs, columns).detach().exp().clamp(1 - self.low, 1 + self.high)
        return -weight * _advantages(columns) * outputs.logprobs

    def is_clipped(self, outputs: TokenOutputs, columns: Columns) -> Tensor:
        ratio = log_ratio(outputs, columns).exp()
        return (ratio < 1 - self.low) | (ratio > 1 + self.high)


class CrossEntropy(Objective):
    """The advantage is its weight."""

    def __call__(self, outputs: TokenOutputs, columns: Columns) -> Tensor:
        return -_advantages(columns) * outputs.logprobs


class Divergence(Objective):
    """From the teacher, over the whole vocabulary. The advantage is its weight."""

    def __call__(self, outputs: TokenOutputs | DistilledOutputs, columns: Columns) -> Tensor:
        if not len(outputs.logprobs):  # every row was dropped, so no teacher was asked
            return outputs.logprobs
        assert isinstance(outputs, DistilledOutputs)
        return _advantages(columns) * outputs.divergence


def log_ratio(outputs: TokenOutputs, columns: Columns) -> Tensor:
    # Without the column, this is the batch's only update: the old policy is the current one.
    old = outputs.logprobs.detach() if columns.old_logprobs is None else columns.old_logprobs
    return (outputs.logprobs - old).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)


def episode_mean(values: Tensor, episode: Tensor) -> Tensor:
    """For each token. An episode's tokens stand together, which spares a device any search."""
    run = (episode != episode.roll(1)).cumsum(0)
    zeros = values.new_zeros(len(values) + 1)
    counts = zeros.index_add(0, run, torch.ones_like(values))
    return zeros.index_add(0, run, values)[run] / counts[run]


def _advantages(columns: Columns) -> Tensor:
    assert columns.advantages is not None
    return columns.advantages
