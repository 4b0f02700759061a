"""The config's `run` and `guards` sections."""

from pathlib import Path
from typing import Annotated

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


class RunConfig(Section):
    marks = (Resume.OPERATIONAL,)

    dir: Annotated[Path, Names.OUTPUT]
    steps: Size = 24
    seed: Annotated[Count, Resume.FIXED] = 0
    save_every: Count = 10
    keep_checkpoints: Size = 2
    eval_every: Annotated[Count, IF_NO_EVAL] = 10
    max_restarts: Count = 3
    stall_timeout_s: Positive = 600.0
    export_mcore: Annotated[bool, NEEDS_TRAINER] = False
    profile_step: Annotated[Size | None, _IF_TOO_LATE] = None

    @property
    def is_over_before_profile(self) -> bool:
        return (self.profile_step or 0) > self.steps


class GuardsConfig(Section):
    marks = (Resume.OPERATIONAL,)

    max_failure_rate: BelowOne = 0.5
    max_mean_logprob_gap: Positive | Auto = "auto"
    max_skipped_steps: Count = 5
