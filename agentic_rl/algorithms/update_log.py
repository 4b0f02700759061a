"""One step's metrics, gathered over its updates of the policy."""

import math
from collections import Counter, defaultdict
from statistics import fmean

import torch
from torch import Tensor

from agentic_rl.algorithms.losses import PolicyLoss
from agentic_rl.core.algorithm import Metrics
from agentic_rl.core.batch import Batch, Columns
from agentic_rl.core.gap import gap_metrics
from agentic_rl.core.model import Pass, TokenOutputs, total_loss


class UpdateLog:
    def __init__(self, loss: PolicyLoss, version: int) -> None:
        self._loss = loss
        self._version = version
        self._per_update: dict[str, list[float]] = defaultdict(list)
        self._per_token: dict[str, list[Tensor]] = defaultdict(list)
        self._totals: Counter[str] = Counter({"tokens/trained": 0})
        self._differences: list[Tensor] = []
        self._temperatures: list[Tensor] = []

    def compare(self, columns: Columns, trainer_logprobs: Tensor) -> None:
        """Like with like: only tokens that these very weights sampled."""
        fresh = (columns.sampler_version == self._version) & ~columns.sampler_logprobs.isnan()
        self._differences.append((trainer_logprobs - columns.sampler_logprobs)[fresh])
        self._temperatures.append(columns.temperature[fresh])

    def gap(self) -> Metrics:
        return gap_metrics(torch.cat(self._differences), torch.cat(self._temperatures))

    def corrected(self, columns: Columns) -> None:
        """Compares the whole batch now: the tokens that will be dropped are those furthest off."""
        assert columns.importance is not None
        assert columns.old_logprobs is not None
        self.compare(columns, columns.old_logprobs)
        self._per_token["correction/weight"].append(columns.importance)
        self._per_token["correction/dropped"].append((columns.importance == 0).float())

    def update(self, batch: Batch, result: Pass[TokenOutputs], grad_norm: float) -> None:
        columns, outputs = batch.columns, result.outputs
        self._totals["tokens/in_rows"] += sum(row.path.length for row in batch.rows)
        self._totals["tokens/computed"] += result.computed_tokens
        if not math.isfinite(grad_norm):
            self._totals["policy/skipped_updates"] += 1
            return
        self._per_update["policy/loss"].append(float(total_loss(self._loss, outputs, columns)))
        self._per_update["policy/grad_norm"].append(grad_norm)
        if batch.rows:
            for name, values in self._loss.diagnostics(outputs, columns).items():
                self._per_token[f"policy/{name}"].append(values)
        self._totals["tokens/trained"] += len(outputs.logprobs)

    def metrics(self) -> Metrics:
        computed = self._totals["tokens/computed"]
        return {
            **{name: fmean(values) for name, values in self._per_update.items()},
            **{name: float(torch.cat(values).mean()) for name, values in self._per_token.items()},
            **self.gap(),
            **self._totals,
            "tokens/sharing": self._totals["tokens/in_rows"] / computed if computed else 1.0,
        }
