"""Where an embodied job starts in its run directory, and whether the run there is its own."""

import hashlib
from pathlib import Path
from typing import Any

from agentic_rl.app.run_dir import check_best_folder, check_no_outputs, last_step
from agentic_rl.app.saved_config import (
    CONFIG_FILE,
    saved_values,
    with_current_secrets,
    write_config,
)
from agentic_rl.core.section import Resume
from agentic_rl.embodied.config import EmbodiedConfig, marks_by_key
from agentic_rl.embodied.controller import DESCRIPTION_FILE
from agentic_rl.errors import UserError
from agentic_rl.loop.checkpoints import Checkpoints, checkpoints_in
from agentic_rl.loop.records import Records
from agentic_rl.runtime.load_object import split_agent_path
from agentic_rl.runtime.log import logger
from agentic_rl.runtime.redaction import without_secrets
from agentic_rl.runtime.run_record import (
    HELD_OUT_SCORE,
    Change,
    Fingerprint,
    RunRecord,
    read_record,
    write_record,
)

_CODE = ("env.path", "policy.path", "demonstrations.path")
# A replay buffer's rows were stored with these applied.
_IN_REPLAY = ("algorithm.gamma", "algorithm.reward_scale", "algorithm.reward_level")
_REMEDY = "to resume, or choose another run.dir"


def find_start(config: EmbodiedConfig) -> int | None:
    """Returns the steps that are done, having recorded the job; or None if nothing is left."""
    run = config.run
    saved = with_current_secrets(saved_values(run.dir), config.flat())
    state, record = Checkpoints(run.dir, run.keep_checkpoints).latest(), read_record(run.dir)
    check_best_folder(config)
    _check_kind(run.dir, saved)
    if not state:
        _check_nothing_is_lost(run.dir, saved)
        record = RunRecord()
    else:
        if (reached := max(state.step, record.exported_step or 0)) > run.steps:
            raise UserError(f"run.steps is {run.steps}, but {run.dir} is already at step {reached}")
        _note_changes(config, saved, record, state.step)
        if record.exported_step == last_step(config) and (run.dir / "export").exists():
            return None
    record.dir, record.inputs = str(run.dir), _fingerprints(config)
    write_record(run.dir, record)
    write_config(config, ["gymnasium"])
    return state.step if state else 0


def record_export(config: EmbodiedConfig) -> None:
    record = read_record(config.run.dir)
    write_record(config.run.dir, record.model_copy(update={"exported_step": last_step(config)}))


def _check_kind(run_dir: Path, saved: dict[str, Any]) -> None:
    if saved and "env.id" not in saved:
        raise UserError(f"run.dir: {run_dir} holds a language model's run; choose another")
    if not saved and any(run_dir.glob(f"checkpoints/*/policy/{DESCRIPTION_FILE}")):
        logger.warning(f"{run_dir / CONFIG_FILE} is missing or damaged, so changes go unnoticed")
    elif not saved:
        check_no_outputs(run_dir)


def _check_nothing_is_lost(run_dir: Path, saved: dict[str, Any]) -> None:
    reached = max((row["step"] for row in Records(run_dir).metrics()), default=0)
    if (run_dir / "export").exists():
        raise UserError(
            f"run.dir: {run_dir} holds a finished run with no checkpoint; choose another"
        )
    if reached > saved.get("run.save_every", 0) > 0 and not checkpoints_in(run_dir):
        raise UserError(
            f"run.dir: {run_dir} has the records of {reached} steps, but their checkpoints are "
            f"gone; put them back {_REMEDY}"
        )
    if reached:
        logger.warning(f"the run stopped at step {reached} with no checkpoint, so it starts again")


def _note_changes(
    config: EmbodiedConfig, saved: dict[str, Any], record: RunRecord, step: int
) -> None:
    """Refuses a change that would make the checkpoint another run's, and records the others."""
    marks, changes = marks_by_key(), {}
    for key, now in config.flat().items():
        before = saved.get(key, now)
        # A project may move, and its files are compared below.
        if before == now or (key in _CODE and before and now and _name(before) == _name(now)):
            continue
        was, shown = (without_secrets({key: value})[key] for value in (before, now))
        if Resume.FIXED in marks[key] or (key in _IN_REPLAY and config.algorithm.is_off_policy):
            raise UserError(
                f"{key} is {shown}, but the run in {config.run.dir} has {was}; restore it {_REMEDY}"
            )
        if not key.startswith(("run.", "trackers.")):
            changes[key] = f"{key} was {was}, and is now {shown}"
    for own in _fingerprints(config):
        if (earlier := record.input(own.key, "code")) and earlier.digest != own.digest:
            changes.setdefault(own.key, f"{own.key}: its file changed")
    _record_changes(record, changes, step)


def _record_changes(record: RunRecord, changes: dict[str, str], step: int) -> None:
    marks = marks_by_key()
    for what in changes.values():
        logger.warning(f"{what}, after step {step}")
        record.changes.append(Change(after_step=step, what=what))
    if any(key == "env.path" or Resume.RESCORES in marks[key] for key in changes):
        record.held_out_scoring += 1
        record.rescored_from.setdefault(HELD_OUT_SCORE, []).append(step + 1)


def _name(path: str) -> str:
    return Path(path).name


def _fingerprints(config: EmbodiedConfig) -> list[Fingerprint]:
    values, found = config.flat(), []
    for key in _CODE:
        if (source := split_agent_path(values[key] or "")[0]).endswith(".py"):
            digest = hashlib.sha256(Path(source).read_bytes()).hexdigest()
            found.append(Fingerprint(key=key, part="code", digest=digest, source=source))
    return found
