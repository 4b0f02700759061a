"""Giving each dry run a process of its own, as its patches and process groups are global."""

import multiprocessing
import multiprocessing.forkserver
import os
import pickle
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from types import ModuleType
from unittest.mock import patch

from agentic_rl.devices.cpu import Cpu
from agentic_rl.models.architecture import read_config
from agentic_rl.models.registry import family_of
from agentic_rl.models.stages import layers_by_stage
from agentic_rl.trainers.dry_run.job import DryJob, RankReport

_CONTEXT = multiprocessing.get_context("forkserver")


def warm_up() -> None:
    """Starts importing the trainers in the background, which takes some seconds."""
    _CONTEXT.set_forkserver_preload(["agentic_rl.trainers.dry_run.preload"])
    environment = Cpu().environment([], trains=False)  # it must leave any accelerator alone
    as_a_trainer = {"TORCHDYNAMO_DISABLE": "1"}  # or Megatron compiles parts of its router
    with patch.dict(os.environ, environment.required | environment.defaults | as_a_trainer):
        multiprocessing.forkserver.ensure_running()


def dry_run(job: DryJob) -> list[RankReport]:
    """Reports on the first pipeline stage, any other that may be the fullest, and the last."""
    warm_up()
    reports, pickled = [], pickle.dumps(job)  # or its tensors would go through shared memory
    for stage in _telling_stages(job):
        with ProcessPoolExecutor(1, _CONTEXT) as child:
            with _without_main_module():
                report = child.submit(_run_stage, pickled, stage)
            reports.append(report.result())
    return reports


def _telling_stages(job: DryJob) -> list[int]:
    """Later stages hold fewer micro-batches, so only more layers or experts can fill one more."""
    if (layout := job.settings.parallelism).pipeline == 1:
        return [0]
    config = read_config(job.folder)
    held, dense = layers_by_stage(config.num_hidden_layers, layout), family_of(config).dense_layers
    larger = set()
    for sizes in ([sum(n >= first for n in layers) for layers in held] for first in (0, dense)):
        larger |= {n for n in range(1, len(sizes)) if sizes[n] > max(sizes[:n])}
    return sorted({0, *larger, layout.pipeline - 1})


@contextmanager
def _without_main_module() -> Iterator[None]:
    """A child that starts inside this does not run the caller's script again."""
    main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def _run_stage(job: bytes, stage: int) -> RankReport:
    from agentic_rl.trainers.dry_run.rank import run_stage

    return run_stage(pickle.loads(job), stage)
