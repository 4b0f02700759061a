"""The loop's guards and records, where they differ from a language model's."""

from agentic_rl.core.episode import Episode
from agentic_rl.core.gap import GUARDED
from agentic_rl.core.loop import Metrics
from agentic_rl.errors import UserError
from agentic_rl.loop.guards import Guards
from agentic_rl.loop.records import Records


class EmbodiedGuards(Guards):
    def check_logprob_gap(self, metrics: Metrics, step: int) -> None:
        try:
            super().check_logprob_gap(metrics, step)
        except UserError:
            raise UserError(
                f"in step {step}, the log-probs of the policy's sample() and score() differ by "
                f"{metrics[GUARDED]:.3g} on average, more than guards.max_mean_logprob_gap allows"
            ) from None

    def check_health(self, metrics: Metrics) -> None:
        if metrics.get("groups/without_signal") and metrics.get("policy/grad_norm") == 0:
            self._warn_once(
                "no group's returns differed in a step, so nothing was learned from it; the task "
                "is too easy or too hard"
            )


class SparseRecords(Records):
    """A step in which no episode ended has no file."""

    def add_episodes(self, step: int, episodes: list[Episode], *, evaluation: bool = False) -> None:
        if episodes:
            super().add_episodes(step, episodes, evaluation=evaluation)
