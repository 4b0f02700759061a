"""Opening a job and training it, for the command line and for Python alike."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from agentic_rl.app.saved_config import overrides_for_saved, with_the_runs_defaults
from agentic_rl.config.load import ConfigText, Job, load_job
from agentic_rl.config.profiles import load_dotenv, profile_values
from agentic_rl.report.trackers.tracking import check_trackers
from agentic_rl.runtime.gc_freeze import heavy_imports
from agentic_rl.runtime.log import logger
from agentic_rl.runtime.redaction import declare_secrets


def open_job(
    source: Path | ConfigText,
    overrides: Sequence[str],
    profile: str | None = None,
    *,
    usual: Mapping[str, Any] | None = None,
    fixed: Mapping[str, Any] | None = None,
) -> Job:
    """Loads and validates a job. `usual` values are defaults, and `fixed` ones override."""
    folders = [source.parent, Path.cwd()] if isinstance(source, Path) else [Path.cwd()]
    if profile:
        load_dotenv(folders)
        fixed = {**(fixed or {}), **profile_values(profile, overrides)}
    saved = overrides_for_saved(source) if isinstance(source, Path) else []
    job = load_job(source, [*saved, *overrides], usual=usual, fixed=fixed)
    job = replace(job, config=with_the_runs_defaults(job.config))
    if not profile and (job.config.calls_an_api or not job.config.method.trains_weights):
        load_dotenv(folders)
        declare_secrets(job.config.flat())
    for message in job.warnings:
        logger.warning(message)
    return job


def train_job(job: Job) -> None:
    check_trackers(job.config.trackers.use, job.config.trackers.project)
    with heavy_imports():
        from agentic_rl.app.start_model import with_start_model

    job = replace(job, config=with_start_model(job.config))
    if not job.config.method.trains_weights:
        from agentic_rl.app.train_library import train_library

        train_library(job.config)
    else:
        with heavy_imports():
            from agentic_rl.app.train import train_weights

        train_weights(job)
