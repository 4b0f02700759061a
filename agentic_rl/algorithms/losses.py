"""Token losses: pure functions of a model's outputs and a batch's columns."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from agentic_rl.core.batch import Columns
from agentic_rl.core.model import TokenOutputs

KlEstimator = Literal["k1", "k2", "k3"]

MAX_LOG_RATIO = 20.0  # keeps exp() finite
_MAX_K3 = 10.0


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


@dataclass(frozen=True)
class ClippedPolicyLoss:
    """PPO's clipped objective, with an optional KL penalty and entropy bonus."""

    clip_low: float = 0.2
    clip_high: float = 0.2
    kl_coef: float = 0.0
    kl_estimator: KlEstimator = "k3"
    entropy_coef: float = 0.0

    def __call__(self, outputs: TokenOutputs, columns: Columns) -> Tensor:
        loss = torch.maximum(*self._surrogates(outputs, columns))
        if self.kl_coef:
            loss = loss + self.kl_coef * self._kl(outputs, columns)
        if self.entropy_coef:
            loss = loss - self.entropy_coef * outputs.entropy
        return loss

    def has_gradient(self, columns: Columns) -> Tensor:
        """False for a token whose every loss term is zero, whatever the model outputs."""
        assert columns.advantages is not None
        return (columns.advantages != 0) | bool(self.kl_coef or self.entropy_coef)

    def diagnostics(self, outputs: TokenOutputs, columns: Columns) -> dict[str, Tensor]:
        """Values for each token, whose means are worth logging."""
        plain, clipped = self._surrogates(outputs, columns)
        values = {"entropy": outputs.entropy, "clip_fraction": (clipped > plain).float()}
        if self.kl_coef:
            values["kl"] = self._kl(outputs, columns)
        return values

    def _surrogates(self, outputs: TokenOutputs, columns: Columns) -> tuple[Tensor, Tensor]:
        assert columns.advantages is not None
        # Without the column, this is the batch's only update: the old policy is the current one.
        old = outputs.logprobs.detach() if columns.old_logprobs is None else columns.old_logprobs
        ratio = (outputs.logprobs - old).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()
        clipped = ratio.clamp(1 - self.clip_low, 1 + self.clip_high)
        return -ratio * columns.advantages, -clipped * columns.advantages

    def _kl(self, outputs: TokenOutputs, columns: Columns) -> Tensor:
        assert columns.reference_logprobs is not None
        return kl_estimate(outputs.logprobs, columns.reference_logprobs, self.kl_estimator)
