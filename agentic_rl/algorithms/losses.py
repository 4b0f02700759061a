"""The policy's loss: a pure function of a model's outputs and a batch's columns."""

from dataclasses import dataclass, field

from torch import Tensor

from agentic_rl.algorithms.kl import KlEstimator, kl_estimate
from agentic_rl.algorithms.objectives import Clipped, Objective
from agentic_rl.core.batch import Columns
from agentic_rl.core.model import TokenOutputs


@dataclass(frozen=True)
class PolicyLoss:
    objective: Objective = field(default_factory=Clipped)
    kl_coef: float = 0.0
    kl_estimator: KlEstimator = "k3"
    entropy_coef: float = 0.0

    def __call__(self, outputs: TokenOutputs, columns: Columns) -> Tensor:
        loss = self.objective(outputs, columns)
        if self.kl_coef:
            loss = loss + self.kl_coef * self._kl(outputs, columns)
        if self.entropy_coef:
            loss = loss - self.entropy_coef * outputs.entropy
        return loss

    def has_gradient(self, columns: Columns) -> Tensor:
        """False for a token whose every loss term is zero, whatever the model outputs."""
        return self.objective.has_gradient(columns) | bool(self.kl_coef or self.entropy_coef)

    def diagnostics(self, outputs: TokenOutputs, columns: Columns) -> dict[str, Tensor]:
        """Values for each token, whose means are worth logging."""
        clipped = self.objective.is_clipped(outputs, columns)
        values = {"entropy": outputs.entropy, "clip_fraction": clipped.float()}
        if self.kl_coef:
            values["kl"] = self._kl(outputs, columns)
        return values

    def _kl(self, outputs: TokenOutputs, columns: Columns) -> Tensor:
        assert columns.reference_logprobs is not None
        return kl_estimate(outputs.logprobs, columns.reference_logprobs, self.kl_estimator)
