"""Checks that stop a run before it trains on garbage."""

from collections.abc import Callable
from dataclasses import dataclass, field

from agentic_rl.core.algorithm import Metrics
from agentic_rl.core.episode import Episode
from agentic_rl.core.errors import UserError


@dataclass
class Guards:
    max_failure_rate: float
    max_mean_logprob_gap: float
    warn: Callable[[str], None]
    _causes_shown: set[str] = field(default_factory=set, init=False)

    def check_failures(self, episodes: list[Episode], where: str) -> None:
        failures = [episode.failure for episode in episodes if episode.failure]
        if len(failures) > self.max_failure_rate * len(episodes):
            raise UserError(
                f"{len(failures)} of {len(episodes)} episodes failed in {where}, more than "
                f"guards.max_failure_rate allows. The first:\n{failures[0].detail}"
            )
        for failure in failures:
            if failure.cause not in self._causes_shown:
                self._causes_shown.add(failure.cause)
                self.warn(
                    f"an episode failed in {where} and is left out; "
                    f"more of this kind will only be counted:\n{failure.detail}"
                )

    def check_logprob_gap(self, metrics: Metrics, where: str) -> None:
        gap = metrics.get("logprob_gap/mean", 0.0)
        if not gap <= self.max_mean_logprob_gap:  # also true of NaN
            raise UserError(
                f"in {where}, sampler and trainer log-probs differ by {gap:.3g} on average, more "
                "than guards.max_mean_logprob_gap allows. They are not computing the same model: "
                "the likely causes are stale sampler weights or too low a precision (model.dtype)"
            )
