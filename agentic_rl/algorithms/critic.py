"""Fitting the critic to a batch's returns."""

import math
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

from agentic_rl.algorithms.config import CriticConfig
from agentic_rl.algorithms.losses import loss_weights
from agentic_rl.algorithms.updates import partition
from agentic_rl.core.batch import Batch, Columns
from agentic_rl.core.loop import Metrics
from agentic_rl.core.model import TrainableModel, ValueOutputs, total_loss


@dataclass(frozen=True)
class ClippedValueLoss:
    clip: float = 0.2

    def __call__(self, outputs: ValueOutputs, columns: Columns) -> Tensor:
        old, returns = columns.old_values, columns.returns
        clipped = old + (outputs.values - old).clamp(-self.clip, self.clip)
        return torch.maximum((outputs.values - returns).square(), (clipped - returns).square()) / 2


async def fit_critic(
    critic: TrainableModel[ValueOutputs], batch: Batch, config: CriticConfig, role: str
) -> Metrics:
    """Updates the critic from a batch that has `old_values` and `returns`."""
    parts = [
        part.with_columns(loss_weights=loss_weights(part.columns.episode, "token-mean"))
        for part in partition(batch, config.updates_per_batch)
    ]
    loss, losses, norms = ClippedValueLoss(config.value_clip), [], []
    for part in parts * config.epochs_per_batch:
        result = await critic.forward_backward(part, loss)
        if math.isfinite(norm := await critic.step(config.lr)):
            losses.append(float(total_loss(loss, result.outputs, part.columns)))
            norms.append(norm)
    metrics = _fit(batch.columns)
    if norms:
        metrics |= {"loss": fmean(losses), "grad_norm": fmean(norms)}
    if skipped := len(parts) * config.epochs_per_batch - len(norms):
        metrics["skipped_updates"] = skipped
    return {f"{role}/{name}": value for name, value in metrics.items()}


def _fit(columns: Columns) -> Metrics:
    """How well the critic predicted these returns before it saw them."""
    values, returns = columns.old_values.double(), columns.returns.double()
    metrics = {"value": float(values.mean())}
    if (variance := float(returns.var(correction=0))) > 1e-10:
        unexplained = float((returns - values).var(correction=0))
        metrics["explained_variance"] = 1 - unexplained / variance
    return metrics
