"""Holding the policy near the model that it began as."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from agentic_rl.algorithms.objectives import MAX_LOG_RATIO

KlEstimator = Literal["k1", "k2", "k3"]

_MAX_K3 = 10.0
_MAX_ERROR = 0.2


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
