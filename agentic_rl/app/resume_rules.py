"""The rules for resuming that a language model's run and an embodied run have in common."""

from pathlib import Path
from typing import Any

from agentic_rl.app.run_dir import last_step
from agentic_rl.app.saved_config import AnyConfig
from agentic_rl.errors import UserError
from agentic_rl.runtime.log import logger
from agentic_rl.runtime.redaction import without_secrets
from agentic_rl.runtime.run_record import read_record, write_record

REMEDY = "to resume, or choose another run.dir"


def check_can_start_again(
    run_dir: Path, reached: int, save_every: int, *, has_finished: bool
) -> None:
    """Refuses to start again with no checkpoint, unless the run stopped before its first."""
    if has_finished:
        raise UserError(
            f"run.dir: {run_dir} holds a finished run with no checkpoint; choose another"
        )
    if reached > save_every > 0:
        raise UserError(
            f"run.dir: {run_dir} has the records of {reached} steps, but their checkpoints are "
            f"gone; put them back {REMEDY}"
        )
    if reached:
        logger.warning(f"the run stopped at step {reached} with no checkpoint, so it starts again")


def check_not_past_end(config: AnyConfig, reached: int) -> None:
    if reached > (run := config.run).steps:
        raise UserError(f"run.steps is {run.steps}, but {run.dir} is already at step {reached}")


def fixed_key_error(run_dir: Path, key: str, before: Any, now: Any) -> UserError:
    """Returns the error for a changed key that must keep its value throughout a run."""
    before, now = (without_secrets({key: value})[key] for value in (before, now))
    return UserError(f"{key} is {now}, but the run in {run_dir} has {before}; restore it {REMEDY}")


def record_export(config: AnyConfig) -> None:
    record = read_record(config.run.dir)
    write_record(config.run.dir, record.model_copy(update={"exported_step": last_step(config)}))
