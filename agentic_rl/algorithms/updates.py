"""The optimizer updates that a policy-gradient method makes from one batch."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

import torch
from torch import Tensor

from agentic_rl.algorithms.config import Aggregation
from agentic_rl.algorithms.losses import (
    PolicyLoss,
    SequenceClipped,
    episode_mean,
    log_ratio,
    loss_weights,
    old_logprobs,
    units_of_mean,
)
from agentic_rl.algorithms.rollout_correction import CorrectedLoss, Correction
from agentic_rl.core.advantages import Advantages
from agentic_rl.core.batch import Batch, Columns
from agentic_rl.core.gap import gap_metrics, masked
from agentic_rl.core.loop import Learned, Metrics
from agentic_rl.core.model import REFERENCE, Model, Pass, Roles, TokenOutputs, total_loss


@dataclass(frozen=True)
class LrSchedule:
    peak: float
    total_steps: int
    warmup_steps: int = 0
    shape: Literal["constant", "linear", "cosine"] = "constant"
    floor: float = 0.0

    def at(self, step: int) -> float:
        """Steps count from 1. Neither the first step nor the last is wasted on a rate of zero."""
        if step <= self.warmup_steps:
            return self.peak * step / self.warmup_steps
        done = (step - 1 - self.warmup_steps) / (self.total_steps - self.warmup_steps)
        left = {"constant": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}
        return self.floor + (self.peak - self.floor) * left[self.shape]


def partition(batch: Batch, parts: int) -> list[Batch]:
    """Runs of whole episodes, in order, so that a group's shared prefix stays together."""
    if parts == 1 and batch.rows:
        return [batch]
    episode = batch.columns.episode
    runs = episode.unique().tensor_split(parts)
    return [batch.rows_with(torch.isin(episode, run)) for run in runs if len(run)]


class UpdateLog:
    """Collects the metrics of one step's updates."""

    def __init__(self, loss: PolicyLoss, version: int) -> None:
        self._loss = loss
        self._version = version
        self._per_update: dict[str, list[float]] = defaultdict(list)
        self._per_token: dict[str, list[Tensor]] = defaultdict(list)
        self._totals: Counter[str] = Counter({"tokens/trained": 0})
        self._differences: list[Tensor] = []
        self._temperatures: list[Tensor] = []
        self._passes: list[tuple[float, int, dict[str, Tensor]]] = []  # loss, tokens, diagnostics

    def compare(self, columns: Columns, trainer_logprobs: Tensor) -> None:
        """Like with like: only tokens that these very weights sampled."""
        fresh = (columns.sampler_version == self._version) & ~columns.sampler_logprobs.isnan()
        self._differences.append(masked(trainer_logprobs - columns.sampler_logprobs, fresh))
        self._temperatures.append(masked(columns.temperature, fresh))

    def gap(self) -> Metrics:
        return gap_metrics(torch.cat(self._differences), torch.cat(self._temperatures))

    def corrected(self, columns: Columns) -> None:
        self._per_token["correction/weight"].append(columns.importance)
        self._per_token["correction/dropped"].append((columns.importance == 0).float())

    def passed(self, batch: Batch, result: Pass[TokenOutputs]) -> None:
        """Notes one of the passes whose gradient the next update applies."""
        columns, outputs = batch.columns, result.outputs
        self._totals["tokens/in_rows"] += sum(row.path.length for row in batch.rows)
        self._totals["tokens/computed"] += result.computed_tokens
        diagnostics = self._loss.diagnostics(outputs, columns) if batch.rows else {}
        loss = float(total_loss(self._loss, outputs, columns))
        self._passes.append((loss, len(outputs.logprobs), diagnostics))

    def updated(self, grad_norm: float, denominator: float = 1.0) -> None:
        passes, self._passes = self._passes, []
        if not math.isfinite(grad_norm):
            self._totals["policy/skipped_updates"] += 1
            return
        self._per_update["policy/loss"].append(sum(loss for loss, _, _ in passes) / denominator)
        self._per_update["policy/grad_norm"].append(grad_norm)
        for _, tokens, diagnostics in passes:
            self._totals["tokens/trained"] += tokens
            for name, values in diagnostics.items():
                self._per_token[f"policy/{name}"].append(values)

    def metrics(self) -> Metrics:
        computed = self._totals["tokens/computed"]
        return {
            **{name: fmean(values) for name, values in self._per_update.items()},
            **{name: float(torch.cat(values).mean()) for name, values in self._per_token.items()},
            **self.gap(),
            **self._totals,
            "tokens/sharing": self._totals["tokens/in_rows"] / computed if computed else 1.0,
        }


@dataclass(frozen=True)
class PolicyUpdates:
    """Turns a batch with advantages into the policy's optimizer steps."""

    loss: PolicyLoss
    aggregation: Aggregation = "token-mean"
    updates_per_batch: int = 1
    epochs_per_batch: int = 1
    correction: Correction | None = None
    nominal_length: int = 1
    check_gap: Callable[[Metrics, int], None] = lambda metrics, step: None
    corrects_in_loss: bool = False  # if the correction allows it; or else by scoring the batch

    async def run(self, batch: Batch, roles: Roles, lr: float, version: int) -> Learned:
        """Update the policy, whose weights have this version, from a batch with advantages."""
        log = UpdateLog(self.loss, version)
        batch = await self.corrected(batch, roles, log)
        is_compared = "importance" in batch.columns
        parts = await self.ready_parts(batch, roles)
        if not is_compared and not any(part.rows for part in parts):
            await _compare_one_row(batch, roles, log)
        for number, part in enumerate(parts * self.epochs_per_batch):
            outputs = await self.forward_backward(part, roles, log)
            if number == 0:
                for columns in () if is_compared else (each.columns for each in parts):
                    log.compare(columns, old_logprobs(outputs, columns))
                self.check_gap(log.gap(), version + 1)
            log.updated(grad_norm=await roles.policy.step(lr))
        return Learned({"policy/lr": lr, **log.metrics()}, _trained(parts))

    async def corrected(self, batch: Batch, roles: Roles, log: UpdateLog) -> Batch:
        """Returns the batch, with the column `importance` if the loss cannot correct itself."""
        if not self.correction or self._corrected_loss:
            return batch
        batch = await _scored(batch, roles.policy, "old_logprobs")
        batch = batch.with_columns(importance=self.correction.weights(batch.columns))
        # The whole batch, now: the tokens that will be dropped are those furthest off.
        log.compare(batch.columns, batch.columns.old_logprobs)
        log.corrected(batch.columns)
        return batch

    async def forward_backward(self, part: Batch, roles: Roles, log: UpdateLog) -> TokenOutputs:
        part, in_loss = await self._with_episode_ratios(part, roles), self._corrected_loss
        result = await roles.policy.forward_backward(part, in_loss or self.loss)
        if in_loss and part.rows:
            part = part.with_columns(**in_loss.added_columns(result.outputs, part.columns))
            log.corrected(part.columns)
        log.passed(part, result)
        return result.outputs

    @property
    def _corrected_loss(self) -> CorrectedLoss | None:
        if self.correction and self.correction.is_tokenwise and self.corrects_in_loss:
            return CorrectedLoss(self.loss, self.correction)
        return None

    async def compare_only(self, batch: Batch, roles: Roles, version: int) -> Learned:
        """Compares the sampler with the trainer, in a step that leaves the policy as it is."""
        log = UpdateLog(self.loss, version)
        await _compare_one_row(batch, roles, log)
        self.check_gap(log.gap(), version + 1)
        return Learned(log.metrics(), Advantages.none())

    async def ready_parts(self, batch: Batch, roles: Roles) -> list[Batch]:
        """Returns a batch for each update, with all the columns that its loss reads."""
        parts = [self._weigh_and_prune(part) for part in partition(batch, self.updates_per_batch)]
        if self.loss.kl_coef:
            parts = [await _scored(part, roles[REFERENCE], "reference_logprobs") for part in parts]
        if len(parts) * self.epochs_per_batch > 1:
            parts = [await _scored(part, roles.policy, "old_logprobs") for part in parts]
        return parts

    async def _with_episode_ratios(self, part: Batch, roles: Roles) -> Batch:
        """A forked episode's rows may be in several micro-batches, none of which sees it whole."""
        columns = part.columns
        is_needed = isinstance(self.loss.objective, SequenceClipped) and "old_logprobs" in columns
        if not is_needed or len(part.rows) == len(columns.episode.unique()):
            return part
        ratios = log_ratio((await roles.policy.score(part)).outputs, columns)
        return part.with_columns(episode_log_ratio=episode_mean(ratios, columns.episode))

    def _weigh_and_prune(self, part: Batch) -> Batch:
        """Sets `loss_weights`, and then drops the rows that have no gradient.

        In that order, those rows still count in the denominators.
        """
        columns, episode = part.columns, part.columns.episode
        weights = (
            columns.importance.clone() if "importance" in columns else torch.ones(len(episode))
        )
        kept = weights > 0
        shares = loss_weights(masked(episode, kept), self.aggregation, self.nominal_length)
        weights[slice(None) if kept.all() else kept] *= shares
        part = part.with_columns(loss_weights=weights)
        return part.rows_with(kept & self.loss.has_gradient(part.columns))


class StreamedUpdate:
    """One update whose batch comes in parts. Their tokens weigh as if the denominator were 1."""

    def __init__(self, updates: PolicyUpdates, version: int) -> None:
        self._updates, self._version = updates, version
        self._log, self._is_compared = UpdateLog(updates.loss, version), False
        self._denominator = 0
        self._places: list[int] = []  # of each episode's group, as they came
        self._advantages: list[Advantages] = []
        self._metrics: dict[str, list[tuple[float, int]]] = defaultdict(list)  # with weights

    async def add(self, batch: Batch, places: list[int], metrics: Metrics, roles: Roles) -> None:
        """`places` says where each episode's group stands in the step."""
        updates, log = self._updates, self._log
        self._last = batch = await updates.corrected(batch, roles, log)
        columns, is_compared = batch.columns, "importance" in batch.columns
        counted = columns.episode[columns.importance > 0] if is_compared else columns.episode
        self._denominator += (units := units_of_mean(counted, updates.aggregation))
        [part] = await updates.ready_parts(batch, roles)
        if part.rows:
            part = part.with_columns(loss_weights=part.columns.loss_weights * units)
            outputs = await updates.forward_backward(part, roles, log)
            if not is_compared:
                log.compare(part.columns, old_logprobs(outputs, part.columns))
        self._is_compared |= is_compared or bool(part.rows)
        numbers = list(range(len(self._places), len(self._places) + len(places)))
        self._advantages.append(_trained([part]).renumbered(numbers))
        self._places += places
        for name, value in metrics.items():  # a reward is an episode's, and all else a token's
            count = len(places if name.startswith("reward/") else columns.episode)
            self._metrics[name].append((value, count))

    async def finish(self, roles: Roles, lr: float) -> Learned:
        """Applies the update. The result's advantages number the episodes in the step's order."""
        log, denominator = self._log, max(1, self._denominator)
        if not self._is_compared:
            await _compare_one_row(self._last, roles, log)
        self._updates.check_gap(log.gap(), self._version + 1)
        log.updated(await roles.policy.step(lr, denominator), denominator)
        means = {
            name: sum(value * count for value, count in parts) / sum(count for _, count in parts)
            for name, parts in self._metrics.items()
        }
        in_step = torch.tensor(self._places).argsort(stable=True).argsort().tolist()
        advantages = Advantages.joined(self._advantages).renumbered(in_step)
        return Learned({**means, "policy/lr": lr, **log.metrics()}, advantages)


def _trained(parts: list[Batch]) -> Advantages:
    """Returns the advantages that were trained, less the tokens that a correction dropped."""
    tokens = []
    for columns in (part.columns for part in parts):
        values = columns.advantages.where(columns.loss_weights > 0, torch.nan)
        tokens.append((columns.episode, columns.turn, values))
    return Advantages.of_tokens(*(torch.cat(each).numpy() for each in zip(*tokens, strict=True)))


async def _scored(batch: Batch, model: Model[TokenOutputs], column: str) -> Batch:
    if column in batch.columns:
        return batch
    return batch.with_columns(**{column: (await model.score(batch)).outputs.logprobs})


async def _compare_one_row(batch: Batch, roles: Roles, log: UpdateLog) -> None:
    """Sampler and trainer are compared on every step, even one with nothing to learn."""
    row = batch.select([0])
    log.compare(row.columns, (await roles.policy.score(row)).outputs.logprobs)
