"""Opening a job and training it, for the command line and for Python alike."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from agentic_rl.cli.messages import warn
from agentic_rl.config.load import ConfigText, Job, load_job
from agentic_rl.config.profiles import load_dotenv, profile_values
from agentic_rl.core.imports import heavy_imports
from agentic_rl.report.trackers.tracking import check_installed


def open_job(
    source: Path | ConfigText,
    overrides: Sequence[str],
    profile: str | None = None,
    *,
    usual: Mapping[str, Any] | None = None,
    fixed: Mapping[str, Any] | None = None,
) -> Job:
    folders = [source.parent, Path.cwd()] if isinstance(source, Path) else [Path.cwd()]
    if profile:
        load_dotenv(folders, warn)
        fixed = {**(fixed or {}), **profile_values(profile, overrides)}
    job = load_job(source, overrides, usual=usual, fixed=fixed)
    if not profile and (job.config.rollout.backend == "remote" or job.config.is_training_free):
        load_dotenv(folders, warn)
    for message in job.warnings:
        warn(message)
    return job


def train_job(job: Job) -> None:
    check_installed(job.config.trackers.use)
    if job.config.is_training_free:
        from agentic_rl.cli.training_free import train_library

        train_library(job.config)
    else:
        with heavy_imports():
            from agentic_rl.cli.train import train_weights

        train_weights(job)
