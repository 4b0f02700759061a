"""Checks that stop a run before it trains on garbage, or warn that it may not be learning."""

import math
from dataclasses import dataclass, field

import torch

from agentic_rl.core import gap
from agentic_rl.core.episode import POLICY, Episode, Group
from agentic_rl.core.loop import Metrics, by_model
from agentic_rl.errors import UserError
from agentic_rl.loop.config import GuardsConfig
from agentic_rl.loop.metrics import episodes_of, staleness
from agentic_rl.runtime.log import logger

_IDLE_STEPS = 5
_SKIP_WINDOW = 100  # steps, so that a long run may skip now and then


class BeforeUpdateError(UserError):
    """A guard's stop within a step that has changed no model, so the step before can be saved."""


@dataclass
class Guards:
    """The checks that stop a run on tokens, or warn of it.

    The loop calls each method at the moment that it is named after.
    """

    config: GuardsConfig
    dtype: torch.dtype = torch.float32  # of the model
    is_served: bool = False
    skipped_steps: list[int] = field(default_factory=list, init=False)  # within the window
    _warned: set[str] = field(default_factory=set, init=False)
    _idle_steps: int = field(default=0, init=False)

    def after_rollout(self, groups: list[Group], step: int, max_staleness: int) -> None:
        self.check_failures(episodes_of(groups), f"step {step}")
        self.check_staleness(staleness(groups, step), max_staleness)
        if max_staleness:
            self.check_correctable(episodes_of(groups))

    def after_update(self, metrics: Metrics, step: int) -> None:
        """Checks an update's metrics.

        If a method did not check the gap before it updated, nothing is fit to be saved.
        """
        self.check_finite(metrics, step)
        self.check_logprob_gap(metrics, step)

    def after_sync(self, metrics: Metrics, step: int) -> None:
        """A step that passes this may be saved."""
        self.check_finite(metrics, step)
        self.check_trainable(metrics, step)
        self.count_skips(metrics, step)

    def after_step(self, metrics: Metrics, step: int) -> None:
        """What stops the run here is no fault of the step's weights."""
        self.check_logprob_gap(metrics, step)  # of the probe that followed the sync
        self.check_skips()
        self.check_health(metrics)

    def check_failures(self, episodes: list[Episode], where: str) -> None:
        failures = [e.failure for e in episodes if e.failure and not e.failed_by_overflow]
        if len(failures) > self.config.max_failure_rate * len(episodes):
            raise UserError(
                f"{len(failures)} of {len(episodes)} episodes failed in {where}, more than "
                f"guards.max_failure_rate allows. The first:\n{failures[0].detail}"
            )
        for failure in failures:
            self._warn_once(
                f"an episode failed ({failure.cause}). It is not trained, or is a miss in an "
                "evaluation; more will only be counted",
                f":\n{failure.detail}",
            )

    def check_correctable(self, episodes: list[Episode]) -> None:
        turns = (turn for e in episodes if not e.is_given for turn in e.turns)
        if any(turn.logprobs is None and turn.sampled_ids for turn in turns):  # an API gives no ids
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

    def check_before_update(self, metrics: Metrics, step: int) -> None:
        """Checks the gap for an algorithm that has not yet updated any model in this step."""
        self.check_finite(metrics, step)
        try:
            self.check_logprob_gap(metrics, step)
        except UserError as error:
            raise BeforeUpdateError(*error.args) from None

    def check_finite(self, metrics: Metrics, step: int) -> None:
        """The weights that fail this must not be saved."""
        for model, found in by_model(metrics, gap.GUARDED).items():
            if math.isinf(found):
                raise UserError(
                    f"in step {step}{_for(model)}, the trainer's log-probs are not finite. Its "
                    "weights have diverged, so they were not saved; lower trainer.lr, and resume "
                    "from a checkpoint of an earlier step"
                )

    def check_logprob_gap(self, metrics: Metrics, step: int) -> None:
        limit = self.config.max_mean_logprob_gap
        for model, found in by_model(metrics, gap.GUARDED).items():
            if found > (gap.usual_limit(self.dtype) if limit == "auto" else limit):
                raise UserError(
                    f"in step {step}{_for(model)}, sampler and trainer log-probs differ by "
                    f"{found:.3g} on average, more than guards.max_mean_logprob_gap "
                    "allows. They are not computing the same model: the likely causes are stale "
                    "sampler weights or too low a precision (model.dtype)"
                )

    def count_skips(self, metrics: Metrics, step: int) -> None:
        """A step counts once, however many of its updates were skipped."""
        self.skipped_steps = [s for s in self.skipped_steps if s > step - _SKIP_WINDOW]
        if skipped := _skipped_updates(metrics):
            self.skipped_steps.append(step)
            logger.warning(
                f"step {step} skipped {skipped:.0f} update(s) whose gradient was not finite"
            )

    def check_skips(self) -> None:
        if len(self.skipped_steps) > self.config.max_skipped_steps:
            raise UserError(
                f"since step {self.skipped_steps[0]}, {len(self.skipped_steps)} steps have skipped "
                "an update, more than guards.max_skipped_steps allows. Check the scale of the "
                "rewards, or lower trainer.lr. The same command resumes after their batches"
            )

    def resume_skips(self, skipped_steps: list[int]) -> None:
        """A run that was stopped for its skips counts anew, and any other counts on."""
        was_stopped = len(skipped_steps) > self.config.max_skipped_steps
        self.skipped_steps = [] if was_stopped else list(skipped_steps)

    def check_trainable(self, metrics: Metrics, step: int) -> None:
        problem = (
            "have no reply to train: each was greedy, as at temperature 0 or top_k 1, or had "
            "train=False"
        )
        if step == 1 and _is_all_untrained(metrics) and not self.is_served:
            raise UserError(f"all the episodes of step 1 {problem}")
        for model, untrained in by_model(metrics, "episodes/untrained").items():
            if model != POLICY and untrained == _graded(metrics):
                self._warn_once(
                    f"roles.models.{model} had no reply to train in a whole step; does the agent "
                    "name a role that it plays?"
                )
        if metrics.get("episodes/untrained"):
            self._warn_once(
                f"some episodes {problem}. They are left out; episodes/untrained counts them"
            )

    def check_health(self, metrics: Metrics) -> None:
        is_explained = _skipped_updates(metrics) or _is_all_untrained(metrics)
        trained = by_model(metrics, "tokens/trained").values()
        is_idle = set(trained) == {0} and not is_explained
        self._idle_steps = self._idle_steps + 1 if is_idle else 0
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
                "the gateway refused some of the agent's calls, and the agent went on; each "
                "refusal's body names what is not supported"
            )
        if metrics["tokens/unchecked"]:
            self._warn_once(
                "the plugin returned tokens that no completion sampled in that context. They are "
                "trained, but cannot be checked against the sampler; tokens/unchecked counts them"
            )

    def _warn_once(self, message: str, detail: str = "") -> None:
        if message not in self._warned:
            self._warned.add(message)
            logger.warning(message + detail)


def _skipped_updates(metrics: Metrics) -> float:
    return sum(count for key, count in metrics.items() if key.endswith("/skipped_updates"))


def _is_all_untrained(metrics: Metrics) -> bool:
    return metrics.get("episodes/untrained") == _graded(metrics)


def _graded(metrics: Metrics) -> float:
    return metrics["episodes/total"] - metrics.get("episodes/failed", 0)


def _for(model: str) -> str:
    return "" if model == POLICY else f" for roles.models.{model}"
