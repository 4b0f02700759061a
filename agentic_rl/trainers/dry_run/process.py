"""Giving each dry run a process of its own, as its patches and process groups are global."""

import multiprocessing
import multiprocessing.forkserver
import os
import pickle
from concurrent.futures import ProcessPoolExecutor
from unittest.mock import patch

from agentic_rl.devices.cpu import Cpu
from agentic_rl.trainers.dry_run.job import DryJob, RankReport

_CONTEXT = multiprocessing.get_context("forkserver")


def warm_up() -> None:
    """Starts importing the trainers in the background, which takes some seconds."""
    _CONTEXT.set_forkserver_preload(["agentic_rl.trainers.dry_run.preload"])
    environment = Cpu().environment([], trains=False)  # it must leave any accelerator alone
    with patch.dict(os.environ, environment.required | environment.defaults):
        multiprocessing.forkserver.ensure_running()


def dry_run(job: DryJob) -> list[RankReport]:
    """For the first pipeline stage and the last. Those between them hold less than the first."""
    warm_up()
    reports, pickled = [], pickle.dumps(job)  # or its tensors would go through shared memory
    for stage in sorted({0, job.settings.compute.parallelism.pipeline - 1}):
        with ProcessPoolExecutor(1, _CONTEXT) as child:
            reports.append(child.submit(_run_stage, pickled, stage).result())
    return reports


def _run_stage(job: bytes, stage: int) -> RankReport:
    from agentic_rl.trainers.dry_run.rank import run_stage

    return run_stage(pickle.loads(job), stage)
