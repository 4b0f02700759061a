"""The optimizer updates that a policy-gradient method makes from one batch."""

from collections.abc import Callable
from dataclasses import dataclass

import torch

from agentic_rl.algorithms.aggregation import Aggregation, loss_weights
from agentic_rl.algorithms.correction import Correction
from agentic_rl.algorithms.losses import PolicyLoss
from agentic_rl.algorithms.objectives import SequenceClipped, episode_mean, log_ratio
from agentic_rl.algorithms.partition import partition
from agentic_rl.algorithms.update_log import UpdateLog
from agentic_rl.core.advantages import Advantages
from agentic_rl.core.algorithm import Learned, Metrics
from agentic_rl.core.batch import Batch
from agentic_rl.core.model import Model, Roles, TokenOutputs


@dataclass(frozen=True)
class PolicyUpdates:
    loss: PolicyLoss
    aggregation: Aggregation = "token-mean"
    updates_per_batch: int = 1
    epochs_per_batch: int = 1
    correction: Correction | None = None
    nominal_length: int = 1
    # Given a step's gap and number before any weight changes, so that it may stop the run cleanly.
    check_gap: Callable[[Metrics, int], None] = lambda metrics, step: None

    async def run(self, batch: Batch, roles: Roles, lr: float, version: int) -> Learned:
        """Update the policy, whose weights have this version, from a batch with advantages."""
        log = UpdateLog(self.loss, version)
        if self.correction:
            batch = await _scored(batch, roles.policy, "old_logprobs")
            batch = batch.with_columns(importance=self.correction.weights(batch.columns))
            log.corrected(batch.columns)
        parts = await self._ready_parts(batch, roles)
        if not self.correction and not any(part.rows for part in parts):
            await _compare_one_row(batch, roles, log)
        for number, ready in enumerate(parts * self.epochs_per_batch):
            part = await self._with_episode_ratios(ready, roles)
            result = await roles.policy.forward_backward(part, self.loss)
            if number == 0:
                for columns in () if self.correction else (each.columns for each in parts):
                    old = columns.old_logprobs  # None if this update is the only one
                    log.compare(columns, result.outputs.logprobs if old is None else old)
                self.check_gap(log.gap(), version + 1)
            log.update(part, result, grad_norm=await roles.policy.step(lr))
        return Learned({"policy/lr": lr, **log.metrics()}, _trained(parts))

    async def compare_only(self, batch: Batch, roles: Roles, version: int) -> Learned:
        """For a step that leaves the policy as it is."""
        log = UpdateLog(self.loss, version)
        await _compare_one_row(batch, roles, log)
        self.check_gap(log.gap(), version + 1)
        return Learned(log.metrics(), Advantages.none())

    async def _ready_parts(self, batch: Batch, roles: Roles) -> list[Batch]:
        parts = [self._weigh_and_prune(part) for part in partition(batch, self.updates_per_batch)]
        if self.loss.kl_coef:
            assert roles.reference
            parts = [await _scored(part, roles.reference, "reference_logprobs") for part in parts]
        if len(parts) * self.epochs_per_batch > 1:
            parts = [await _scored(part, roles.policy, "old_logprobs") for part in parts]
        return parts

    async def _with_episode_ratios(self, part: Batch, roles: Roles) -> Batch:
        """A forked episode's rows may be in several micro-batches, none of which sees it whole."""
        columns = part.columns
        is_needed = (
            isinstance(self.loss.objective, SequenceClipped) and columns.old_logprobs is not None
        )
        if not is_needed or len(part.rows) == len(columns.episode.unique()):
            return part
        ratios = log_ratio((await roles.policy.score(part)).outputs, columns)
        return part.with_columns(episode_log_ratio=episode_mean(ratios, columns.episode))

    def _weigh_and_prune(self, part: Batch) -> Batch:
        """In that order, so that rows without a gradient still count in the denominators."""
        episode, importance = part.columns.episode, part.columns.importance
        weights = torch.ones(len(episode)) if importance is None else importance.clone()
        kept = weights > 0
        weights[kept] *= loss_weights(episode[kept], self.aggregation, self.nominal_length)
        part = part.with_columns(loss_weights=weights)
        return part.rows_with(kept & self.loss.has_gradient(part.columns))


def _trained(parts: list[Batch]) -> Advantages:
    """From what the trainer was given, less the tokens that a correction dropped."""
    tokens = []
    for columns in (part.columns for part in parts):
        assert columns.advantages is not None
        assert columns.loss_weights is not None
        values = columns.advantages.where(columns.loss_weights > 0, torch.nan)
        tokens.append((columns.episode, columns.turn, values))
    return Advantages.of_tokens(*(torch.cat(each).numpy() for each in zip(*tokens, strict=True)))


async def _scored(batch: Batch, model: Model[TokenOutputs], column: str) -> Batch:
    if getattr(batch.columns, column) is not None:
        return batch
    return batch.with_columns(**{column: (await model.score(batch)).outputs.logprobs})


async def _compare_one_row(batch: Batch, roles: Roles, log: UpdateLog) -> None:
    """Sampler and trainer are compared on every step, even one with nothing to learn."""
    row = batch.select([0])
    log.compare(row.columns, (await roles.policy.score(row)).outputs.logprobs)
