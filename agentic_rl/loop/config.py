"""The config's `run` and `guards` sections."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator

from agentic_rl.core.section import (
    IF_NO_EVAL,
    NEEDS_TRAINER,
    Auto,
    BelowOne,
    Count,
    Names,
    Positive,
    Resume,
    Section,
    Size,
    UnusedIf,
)

ENDLESS = 10**9  # steps
_IF_TOO_LATE = UnusedIf("run.is_over_before_profile", because="the run ends before that step")


def _held_out_metric(name: str) -> str:
    if not name.removeprefix("-").startswith("eval/"):
        raise ValueError("should be a metric under eval/, with a - before it if lower is better")
    return name


_HeldOutMetric = Annotated[str, AfterValidator(_held_out_metric)]


class RunConfig(Section):
    marks = (Resume.OPERATIONAL,)

    dir: Annotated[Path, Names.OUTPUT]
    steps: Size = 24
    epochs: Positive | None = None
    seed: Annotated[Count, Resume.FIXED] = 0
    save_every: Count = 10
    keep_checkpoints: Size = 2
    eval_every: Annotated[Count, IF_NO_EVAL] = 10
    keep_best: Annotated[_HeldOutMetric | None, IF_NO_EVAL] = "eval/reward"
    patience: Size | None = None
    start_from: Annotated[str | None, Names.MODEL] = None
    max_restarts: Count = 3
    stall_timeout_s: Positive = 600.0
    export_mcore: Annotated[bool, NEEDS_TRAINER] = False
    profile_step: Annotated[Size | None, _IF_TOO_LATE] = None

    def conflicts(self) -> Iterator[str]:
        if self.patience and not (self.keep_best and self.eval_every):
            yield "run.patience counts evaluations, so it needs run.keep_best and run.eval_every"

    @property
    def is_over_before_profile(self) -> bool:
        return (self.profile_step or 0) > self.steps


class GuardsConfig(Section):
    marks = (Resume.OPERATIONAL,)

    max_failure_rate: BelowOne = 0.5
    max_mean_logprob_gap: Positive | Auto = "auto"
    max_skipped_steps: Count = 5
