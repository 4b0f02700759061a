"""Claiming a run directory without harming what is in it."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from agentic_rl.app.saved_config import CONFIG_FILE, AnyConfig
from agentic_rl.compat.mindspeed.layout import TRACKER_FILE
from agentic_rl.config.paths import ORIGIN_FILE, START_FOLDER
from agentic_rl.config.permissions import STRICT_UMASK, make_strict
from agentic_rl.errors import UserError
from agentic_rl.loop.best import BEST_FILE, BEST_FOLDER, Best, Kept
from agentic_rl.loop.feedback import FEEDBACK_FILE
from agentic_rl.loop.records import Records
from agentic_rl.report.run_files import REPORT_FILE, TOKENIZER_FILE
from agentic_rl.runtime.response_cache import CACHE_FILE
from agentic_rl.runtime.run_record import HELD_OUT_SCORE, RECORD_FILES

_REPLACED = ("checkpoints", "export", START_FOLDER)
_OUTPUTS = (
    *(CONFIG_FILE, *RECORD_FILES, "metrics.jsonl", "episodes", "eval", "advantages", *_REPLACED),
    *("traces", "step_[0-9]*", "iter_[0-9]*", REPORT_FILE, TOKENIZER_FILE, FEEDBACK_FILE),
    TRACKER_FILE,
)
_SHARED = (".lock", CACHE_FILE, "epoch_[0-9]*")  # a folder may have these before it holds a run


@contextmanager
def claimed(config: AnyConfig) -> Iterator[None]:
    _check_outside_runs(config.run.dir)
    if config.security.strict_paths:
        os.umask(STRICT_UMASK)
    with locked(config.run.dir):
        yield
        if config.security.strict_paths:
            make_strict(own_files(config.run.dir))


@contextmanager
def locked(run_dir: Path) -> Iterator[None]:
    try:
        run_dir.mkdir(parents=True, exist_ok=True)
        lock = (run_dir / ".lock").open("a")
    except OSError as error:
        raise UserError(f"run.dir: cannot write to {run_dir}: {error.strerror}") from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"run.dir: another process is training in {run_dir}") from None
        yield


def check_writable(run_dir: Path) -> None:
    """Refuses a run directory that could not be written, without making it."""
    _check_outside_runs(run_dir)
    nearest = next(folder for folder in (run_dir, *run_dir.parents) if os.path.lexists(folder))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise UserError(f"run.dir: {nearest} is not a folder that you can write to")


def check_no_outputs(folder: Path) -> None:
    """Refuse a folder that is no run, but has files with the names of a run's."""
    entries = (entry for name in _OUTPUTS for entry in folder.glob(name))
    if present := [entry.name for entry in entries if not (entry / ORIGIN_FILE).exists()]:
        raise UserError(
            f"run.dir: {folder} has a {present[0]} that is not from a run, and would be "
            "overwritten; choose another"
        )


def _check_outside_runs(run_dir: Path) -> None:
    for folder in (run_dir, *run_dir.parents):
        is_in_a_run = folder.name in _REPLACED and (folder.parent / "metrics.jsonl").exists()
        if is_in_a_run or (folder.name == BEST_FOLDER and (folder / BEST_FILE).exists()):
            raise UserError(
                f"run.dir: {folder} belongs to the run in {folder.parent}, which may replace all "
                "that is in it; choose a folder outside it"
            )


def check_best_folder(config: AnyConfig) -> None:
    folder = config.run.dir / BEST_FOLDER
    if config.evaluates and config.run.keep_best and folder.exists() and not Kept.read(folder):
        raise UserError(
            f"{folder} is not from a run, and the best model would replace it; move it, or set "
            "run.keep_best=null"
        )


def open_best(config: AnyConfig) -> Best | None:
    return Best(config.run) if config.evaluates else None


def last_step(config: AnyConfig) -> int:
    """Returns the step at which the run ends, which is earlier if its patience has run out."""
    if not config.run.patience or not Best(config.run).is_out_of_patience(
        rows := Records(config.run.dir).metrics()
    ):
        return config.run.steps
    return int(max(row["step"] for row in rows if HELD_OUT_SCORE in row))


def own_files(run_dir: Path) -> list[Path]:
    """All that runs have written. The user may keep other files beside them."""
    tops = [top for name in (*_OUTPUTS, *_SHARED) for top in run_dir.glob(name)]
    tops += [file.parent for file in run_dir.glob(f"{BEST_FOLDER}/{BEST_FILE}")]
    return [entry for top in tops for entry in (top, *top.rglob("*"))]
