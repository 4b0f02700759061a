"""Checks that stop a run before it trains on garbage, or warn that it may not be learning."""

from collections.abc import Callable
from dataclasses import dataclass, field

from agentic_rl.core import gap
from agentic_rl.core.algorithm import Metrics
from agentic_rl.core.episode import Episode
from agentic_rl.core.errors import UserError

_IDLE_STEPS = 5
_GAP_TOKENS = 64  # fewer count for less, as one rounded logit could decide their mean


@dataclass
class Guards:
    max_failure_rate: float
    max_mean_logprob_gap: float
    warn: Callable[[str], None]
    _warned: set[str] = field(default_factory=set, init=False)
    _idle_steps: int = field(default=0, init=False)

    def check_failures(self, episodes: list[Episode], where: str) -> None:
        failures = [episode.failure for episode in episodes if episode.failure]
        if len(failures) > self.max_failure_rate * len(episodes):
            raise UserError(
                f"{len(failures)} of {len(episodes)} episodes failed in {where}, more than "
                f"guards.max_failure_rate allows. The first:\n{failures[0].detail}"
            )
        for failure in failures:
            self._warn_once(
                f"an episode failed ({failure.cause}) and is left out; more will only be counted",
                f":\n{failure.detail}",
            )

    def check_correctable(self, episodes: list[Episode]) -> None:
        if any(turn.logprobs is None for e in episodes if not e.is_given for turn in e.turns):
            raise UserError(
                "the plugin returned tokens that no completion sampled in that context, so their "
                "staleness cannot be corrected; return the sampled ids, or set "
                "cluster.max_staleness to 0"
            )

    def check_staleness(self, metrics: Metrics, bound: int) -> None:
        """The gap covers only tokens from the newest weights, so it would miss a lost sync."""
        if (lag := metrics.get("episodes/staleness", 0)) > bound:
            raise UserError(
                f"some tokens were sampled by weights {lag} step(s) old, and cluster.max_staleness "
                f"is {bound}: a sampler has missed an update"
            )

    def check_logprob_gap(self, metrics: Metrics, where: str) -> None:
        mean, tokens = metrics.get(gap.MEAN, 0.0), metrics.get(gap.TOKENS, 0)
        if not mean * min(1, tokens / _GAP_TOKENS) <= self.max_mean_logprob_gap:  # true of NaN
            raise UserError(
                f"in {where}, sampler and trainer log-probs differ by {mean:.3g} on average, more "
                "than guards.max_mean_logprob_gap allows. They are not computing the same model: "
                "the likely causes are stale sampler weights or too low a precision (model.dtype)"
            )

    def check_health(self, metrics: Metrics) -> None:
        self._idle_steps = self._idle_steps + 1 if metrics.get("tokens/trained") == 0 else 0
        if self._idle_steps >= _IDLE_STEPS:
            self._warn_once(
                f"no group's rewards have differed for {_IDLE_STEPS} steps, so nothing is being "
                "learned; the tasks are too easy or too hard, or the grader is broken"
            )
        if 2 * metrics["episodes/truncated"] > metrics["episodes/total"]:
            self._warn_once("most of a step's episodes were cut off; see rollout.max_new_tokens")
        if 2 * metrics.get("agent/malformed_calls", 0) > metrics.get("agent/tool_calls", 0):
            self._warn_once(
                "most of a step's tool calls were malformed, and so did not run; read some with "
                "`agentic_rl rollout`, and see model.tool_format"
            )
        if metrics.get("agent/refused_calls"):
            self._warn_once(
                "the gateway refused some of the agent's calls, and the agent went on; "
                "see docs/gateway.md for what it does not support"
            )
        if metrics["tokens/unchecked"]:
            self._warn_once(
                "the plugin returned tokens that no completion sampled in that context. They are "
                "trained, but cannot be checked against the sampler; tokens/unchecked counts them"
            )

    def _warn_once(self, message: str, detail: str = "") -> None:
        if message not in self._warned:
            self._warned.add(message)
            self.warn(message + detail)
