"""Correcting for tokens that were sampled from other weights, or by other arithmetic."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from agentic_rl.algorithms.config import CorrectionConfig
from agentic_rl.algorithms.losses import MAX_LOG_RATIO, PolicyLoss, old_logprobs
from agentic_rl.core.batch import Columns
from agentic_rl.core.model import TokenOutputs


@dataclass(frozen=True)
class Correction:
    config: CorrectionConfig  # whose mode is not `auto`

    @property
    def is_tokenwise(self) -> bool:
        """Whether a token's weight needs no other token, and can change no denominator."""
        config = self.config
        return (config.mode, config.level, config.veto) == ("truncate", "token", "none")

    def weights(self, columns: Columns) -> Tensor:
        """A factor for each token's loss. Zero drops the token, from the denominator too."""
        # A plugin's token without a sampler log-prob is taken as the trainer's own.
        log_ratio = _bounded((columns.old_logprobs - columns.sampler_logprobs).nan_to_num(0.0))
        return self._importance(log_ratio, columns.episode) * ~self._vetoed(log_ratio, columns)

    def _importance(self, log_ratio: Tensor, episode: Tensor) -> Tensor:
        if self.config.mode == "none":
            return torch.ones_like(log_ratio)
        if self.config.level != "token":
            is_sum = self.config.level == "sequence"
            log_ratio = _over_episode(log_ratio, episode, "sum" if is_sum else "mean")
        ratio = _bounded(log_ratio).exp()
        if self.config.mode == "truncate":
            return ratio.clamp(self.config.low, self.config.high)
        return ratio * ~_outside(ratio, self.config.low, self.config.high)

    def _vetoed(self, log_ratio: Tensor, columns: Columns) -> Tensor:
        episode, low = columns.episode, self.config.veto_low
        high = self.config.veto_high or math.inf
        match self.config.veto:
            case "none":
                return torch.zeros_like(log_ratio, dtype=torch.bool)
            case "max":
                fires = (
                    _over_episode(_outside(log_ratio.exp(), low, high).float(), episode, "sum") > 0
                )
            case "geometric":
                fires = _outside(_over_episode(log_ratio, episode, "mean").exp(), low, high)
            case "kl3":
                fires = _over_episode(log_ratio.expm1() - log_ratio, episode, "mean") > high
        if self.config.veto_negative_only:
            fires &= _over_episode(columns.advantages, episode, "mean") < 0
        return fires


@dataclass(frozen=True)
class CorrectedLoss:
    """A loss times a tokenwise correction, which then needs no forward pass of its own."""

    loss: PolicyLoss
    correction: Correction

    def __call__(self, outputs: TokenOutputs, columns: Columns) -> Tensor:
        columns = columns | self.added_columns(outputs, columns)
        return self.loss(outputs, columns) * columns.importance

    def added_columns(self, outputs: TokenOutputs, columns: Columns) -> dict[str, Tensor]:
        """The columns that a correction before the pass would have given the loss."""
        old = {"old_logprobs": old_logprobs(outputs, columns)}
        importance = self.correction.weights(columns | old)
        return {"importance": importance, "loss_weights": columns.loss_weights * importance}


def _over_episode(values: Tensor, episode: Tensor, reduce: Literal["sum", "mean"]) -> Tensor:
    """Returns for each token the sum or the mean over its episode."""
    totals = episode.bincount(values)
    return (totals if reduce == "sum" else totals / episode.bincount())[episode]


def _outside(values: Tensor, low: float, high: float) -> Tensor:
    return (values < low) | (values > high)


def _bounded(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
