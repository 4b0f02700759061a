"""Where an embodied job starts in its run directory, and whether the run there is its own."""

import hashlib
from pathlib import Path
from typing import Any

from agentic_rl.app.resume_rules import (
    check_can_start_again,
    check_not_past_end,
    fixed_key_error,
)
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
from agentic_rl.loop.checkpoints import Checkpoints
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


def find_start(config: EmbodiedConfig) -> int | None:
    """Returns the steps that are done, having recorded the job; or None if nothing is left."""
    run = config.run
    saved = with_current_secrets(saved_values(run.dir), config.flat())
    state, record = Checkpoints(run.dir, run.keep_checkpoints).latest(), read_record(run.dir)
    check_best_folder(config)
    _check_kind(run.dir, saved)
    if not state:
        reached = int(max((row["step"] for row in Records(run.dir).metrics()), default=0))
        every, has_export = saved.get("run.save_every", 0), (run.dir / "export").exists()
        check_can_start_again(run.dir, reached, every, has_finished=has_export)
        record = RunRecord()
    else:
        check_not_past_end(config, max(state.step, record.exported_step or 0))
        _note_changes(config, saved, record, state.step)
        if record.exported_step == last_step(config) and (run.dir / "export").exists():
            return None
    record.dir, record.inputs = str(run.dir), _fingerprints(config)
    write_record(run.dir, record)
    write_config(config, ["gymnasium"])
    return state.step if state else 0


def _check_kind(run_dir: Path, saved: dict[str, Any]) -> None:
    if saved and "env.id" not in saved:
        raise UserError(f"run.dir: {run_dir} holds a language model's run; choose another")
    if not saved and any(run_dir.glob(f"checkpoints/*/policy/{DESCRIPTION_FILE}")):
        logger.warning(f"{run_dir / CONFIG_FILE} is missing or damaged, so changes go unnoticed")
    elif not saved:
        check_no_outputs(run_dir)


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
        if Resume.FIXED in marks[key] or (key in _IN_REPLAY and config.algorithm.is_off_policy):
            raise fixed_key_error(config.run.dir, key, before, now)
        if not key.startswith(("run.", "trackers.")):
            was, shown = (without_secrets({key: value})[key] for value in (before, now))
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
