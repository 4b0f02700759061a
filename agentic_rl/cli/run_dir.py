"""Claiming a run directory without harming what is in it."""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import yaml

from agentic_rl.config.load import VERSIONS_KEY
from agentic_rl.config.permissions import STRICT_UMASK, make_strict
from agentic_rl.config.schema import Config
from agentic_rl.core.errors import UserError
from agentic_rl.core.memo import MEMO_FILE
from agentic_rl.loop.checkpoints import Checkpoints, RunState
from agentic_rl.loop.feedback import FEEDBACK_FILE
from agentic_rl.loop.files import replacing
from agentic_rl.loop.records import Records
from agentic_rl.report.keeper import REPORT_FILE, TOKENIZER_FILE
from agentic_rl.weights.checkpoint.layout import TRACKER_FILE

_FORMAT_VERSION = 1
_PACKAGES = ("agentic_rl", "torch", "transformers", "megatron-core", "ray")
_OUTPUTS = (
    "config.yaml",
    "metrics.jsonl",
    "episodes",
    "eval",
    "advantages",
    "checkpoints",
    "export",
    "start_model",
    "traces",
    "step_0",
    REPORT_FILE,
    TOKENIZER_FILE,
    FEEDBACK_FILE,
    TRACKER_FILE,
)
_LIBRARY_OUTPUTS = (MEMO_FILE, "step_[0-9]*", "epoch_[0-9]*")
# With another value for one of these, the checkpoint would be some other run's.
_IDENTITY = (
    "model.path",
    "model.mcore_weights",
    "data.train",
    "data.shuffle",
    "algorithm.name",
    "run.seed",
    "rollout.replay",
    "library.start",
    "trainer.backend",
    "trainer.lora_rank",
    "trainer.lora_alpha",
    "trainer.lora_targets",
)


@contextmanager
def claimed(config: Config) -> Iterator[None]:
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
        lock = (run_dir / ".lock").open("w")
    except OSError as error:
        raise UserError(f"run.dir: cannot write to {run_dir}: {error.strerror}") from error
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"run.dir: another process is training in {run_dir}") from None
        yield


def check_writable(run_dir: Path) -> None:
    """Without making it."""
    nearest = next(folder for folder in (run_dir, *run_dir.parents) if os.path.lexists(folder))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        raise UserError(f"run.dir: {nearest} is not a folder that you can write to")


def steps_done(config: Config, warn: Callable[[str], None], tasks: int) -> int:
    """Those that the directory already holds. It changes nothing."""
    run = config.run
    state = Checkpoints(run.dir, run.keep_checkpoints).latest()
    check_continues(config, state, warn)
    if not state:
        return 0
    if state.step > run.steps:
        raise UserError(f"run.steps is {run.steps}, but {run.dir} is already at step {state.step}")
    if state.tasks not in (None, tasks):
        warn(
            f"data.train had {state.tasks} tasks up to step {state.step}, and now has {tasks}; "
            "their order changes, so this pass may repeat some and skip others"
        )
    return state.step


def check_continues(config: Config, state: RunState | None, warn: Callable[[str], None]) -> None:
    """Refuse a directory whose contents this run would overwrite or misread."""
    run_dir = config.run.dir
    saved = _saved_config(run_dir)
    if not state and (run_dir / "export").exists():
        raise UserError(
            f"run.dir: {run_dir} holds a finished run with no checkpoint; choose another"
        )
    if not state and not (run_dir / FEEDBACK_FILE).exists():
        return
    stages = saved.get("curriculum", {}).get("stages", [])
    if saved and len(stages) != len(config.curriculum.stages):
        raise UserError(
            f"curriculum.stages: the run in {run_dir} has {len(stages)}; choose another run.dir"
        )
    for key, value in config.flat().items():
        section, name = key.split(".")
        before = saved.get(section, {}).get(name, value)
        if before != value and key in _IDENTITY:
            raise UserError(
                f"{key} is {value}, but the run in {run_dir} has {before}; "
                "restore it to resume, or choose another run.dir"
            )
        bends_schedule = key == "run.steps" and config.trainer.lr_schedule != "constant"
        if before != value and bends_schedule:
            warn(f"run.steps was {before}; the learning rate now decays over {value} steps")
        elif before != value and section != "run" and state:
            warn(f"{key} was {before} up to step {state.step}, and is now {value}")


def save_config(config: Config) -> None:
    versions = {"run_format": _FORMAT_VERSION} | {name: version(name) for name in _PACKAGES}
    if config.rollout.backend == "vllm":
        versions["vllm"] = version("vllm")
    record = config.model_dump(mode="json") | {VERSIONS_KEY: versions}
    with replacing(config.run.dir / "config.yaml") as scratch:
        scratch.write_text(yaml.safe_dump(record, sort_keys=False, allow_unicode=True), "utf-8")


def before_and_after(config: Config) -> str:
    """A line, or nothing."""
    rows = Records(config.run.dir).metrics()
    key, label = ("eval/reward", "Held-out") if config.data.eval else ("reward/mean", "Training")
    scores = [row[key] for row in rows if key in row]
    return f"{label} reward: {scores[0]:.3f} before, {scores[-1]:.3f} after\n" if scores else ""


def own_files(run_dir: Path) -> list[Path]:
    """All that runs have written. The user may keep other files beside them."""
    tops = [
        top
        for name in (*_OUTPUTS, ".lock", "iter_*", *_LIBRARY_OUTPUTS)
        for top in run_dir.glob(name)
    ]
    return [entry for top in tops for entry in (top, *top.rglob("*"))]


def _saved_config(run_dir: Path) -> dict[str, Any]:
    present = [name for name in _OUTPUTS if (run_dir / name).exists()]
    if not present:
        return {}
    try:
        saved: dict[str, Any] = yaml.safe_load((run_dir / "config.yaml").read_bytes())
        run_format = saved[VERSIONS_KEY]["run_format"]
    except (OSError, yaml.YAMLError, KeyError, TypeError):
        raise UserError(
            f"run.dir: {run_dir} has a {present[0]} that is not from a run, and would be "
            "overwritten; choose another"
        ) from None
    if run_format != _FORMAT_VERSION:
        raise UserError(f"run.dir: {run_dir} has format {run_format}; upgrade agentic_rl to use it")
    return saved
