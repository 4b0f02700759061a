"""The optimizer updates that a policy-gradient method makes from one batch."""

import statistics
from collections import defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor

from agentic_rl.algorithms.aggregation import Aggregation, loss_weights
from agentic_rl.algorithms.losses import ClippedPolicyLoss
from agentic_rl.core.algorithm import Metrics
from agentic_rl.core.batch import Batch, Columns
from agentic_rl.core.model import Model, Pass, Roles, TokenOutputs, total_loss


@dataclass(frozen=True)
class PolicyUpdates:
    loss: ClippedPolicyLoss
    aggregation: Aggregation = "token-mean"
    updates_per_batch: int = 1
    epochs_per_batch: int = 1

    async def run(self, batch: Batch, roles: Roles, lr: float) -> Metrics:
        """Update the policy from a batch that has advantages."""
        log = _Log(self.loss)
        parts = [self._weigh_and_prune(part) for part in self._partition(batch)]
        if roles.reference:
            parts = [await _scored(part, roles.reference, "reference_logprobs") for part in parts]
        if len(parts) * self.epochs_per_batch > 1:
            parts = [await _scored(part, roles.policy, "old_logprobs") for part in parts]
        if not any(part.rows for part in parts):
            # There is nothing to learn, but sampler and trainer are compared on every step.
            probe = batch.select([0])
            log.compare(probe.columns, (await roles.policy.score(probe)).outputs.logprobs)
        for part in parts * self.epochs_per_batch:
            result = await roles.policy.forward_backward(part, self.loss)
            log.update(part, result, grad_norm=await roles.policy.step(lr))
        return {"policy/lr": lr, **log.metrics()}

    def _partition(self, batch: Batch) -> list[Batch]:
        """Runs of whole episodes, in order, so that a group's shared prefix stays together."""
        episode = batch.columns.episode
        runs = episode.unique().tensor_split(self.updates_per_batch)
        return [batch.rows_with(torch.isin(episode, run)) for run in runs if len(run)]

    def _weigh_and_prune(self, part: Batch) -> Batch:
        """In that order, so that rows without a gradient still count in the denominators."""
        weights = loss_weights(part.columns.episode, self.aggregation)
        part = part.with_columns(loss_weights=weights)
        return part.rows_with(self.loss.has_gradient(part.columns))


async def _scored(batch: Batch, model: Model[TokenOutputs], column: str) -> Batch:
    return batch.with_columns(**{column: (await model.score(batch)).outputs.logprobs})


class _Log:
    """Gathers one step's metrics over its updates."""

    def __init__(self, loss: ClippedPolicyLoss) -> None:
        self._loss = loss
        self._per_update: dict[str, list[float]] = defaultdict(list)
        self._per_token: dict[str, list[Tensor]] = defaultdict(list)
        self._totals = {"tokens/in_rows": 0, "tokens/computed": 0, "tokens/trained": 0}
        self._gaps: list[Tensor] = []

    def compare(self, columns: Columns, trainer_logprobs: Tensor) -> None:
        known = ~columns.sampler_logprobs.isnan()
        self._gaps.append((trainer_logprobs - columns.sampler_logprobs)[known].abs())

    def update(self, batch: Batch, result: Pass[TokenOutputs], grad_norm: float) -> None:
        columns, outputs = batch.columns, result.outputs
        old = columns.old_logprobs
        self.compare(columns, outputs.logprobs if old is None else old)
        self._per_update["loss"].append(float(total_loss(self._loss, outputs, columns)))
        self._per_update["grad_norm"].append(grad_norm)
        if batch.rows:
            for name, values in self._loss.diagnostics(outputs, columns).items():
                self._per_token[name].append(values)
        self._totals["tokens/in_rows"] += sum(len(row.tokens) for row in batch.rows)
        self._totals["tokens/computed"] += result.computed_tokens
        self._totals["tokens/trained"] += len(outputs.logprobs)

    def metrics(self) -> Metrics:
        metrics = {f"policy/{k}": statistics.fmean(v) for k, v in self._per_update.items()}
        metrics |= {f"policy/{k}": float(torch.cat(v).mean()) for k, v in self._per_token.items()}
        if len(gaps := torch.cat(self._gaps)):
            metrics["logprob_gap/max"] = float(gaps.max())
            metrics["logprob_gap/mean"] = float(gaps.mean())
        return metrics | self._totals
