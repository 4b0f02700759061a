"""Fitting the critic to a batch's returns."""

import math
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor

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
        assert old is not None
        assert returns is not None
        clipped = old + (outputs.values - old).clamp(-self.clip, self.clip)
        return torch.maximum((outputs.values - returns).square(), (clipped - returns).square()) / 2


@dataclass(frozen=True)
class CriticUpdates:
    loss: ClippedValueLoss
    lr: float
    updates_per_batch: int = 1
    epochs_per_batch: int = 1

    async def run(self, batch: Batch, critic: TrainableModel[ValueOutputs]) -> Metrics:
        """Update the critic from a batch that has old values and returns."""
        parts = [
            part.with_columns(loss_weights=loss_weights(part.columns.episode, "token-mean"))
            for part in partition(batch, self.updates_per_batch)
        ]
        losses, norms = [], []
        for part in parts * self.epochs_per_batch:
            result = await critic.forward_backward(part, self.loss)
            if math.isfinite(norm := await critic.step(self.lr)):
                losses.append(float(total_loss(self.loss, result.outputs, part.columns)))
                norms.append(norm)
        metrics = _fit(batch.columns)
        if norms:
            metrics |= {"critic/loss": fmean(losses), "critic/grad_norm": fmean(norms)}
        if skipped := len(parts) * self.epochs_per_batch - len(norms):
            metrics["critic/skipped_updates"] = skipped
        return metrics


def _fit(columns: Columns) -> Metrics:
    """How well the critic predicted these returns before it saw them."""
    values, returns = columns.old_values, columns.returns
    assert values is not None
    assert returns is not None
    values, returns = values.double(), returns.double()
    metrics = {"critic/value": float(values.mean())}
    if (variance := float(returns.var(correction=0))) > 1e-10:
        unexplained = float((returns - values).var(correction=0))
        metrics["critic/explained_variance"] = 1 - unexplained / variance
    return metrics
