"""Running a function on several real Megatron ranks."""

import multiprocessing
import tempfile
from concurrent.futures import FIRST_EXCEPTION, ProcessPoolExecutor, wait
from pathlib import Path

import torch
from ray import cloudpickle

from agentic_rl.devices.rendezvous import FileRendezvous
from agentic_rl.trainers.megatron.backend import Megatron
from tests.support.local import trainer_settings

# Importing these takes far longer than a tiny model's work, so ranks are forked after it.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([__name__, "agentic_rl.trainers.megatron.trainer"])


def on_ranks(parallelism, function):
    """What `function()` returns on the first rank."""
    pool = ProcessPoolExecutor(parallelism.ranks, _CONTEXT)
    with tempfile.TemporaryDirectory() as scratch, pool:
        work = (parallelism, FileRendezvous(Path(scratch)), cloudpickle.dumps(function))
        futures = [pool.submit(_as_rank, rank, *work) for rank in range(parallelism.ranks)]
        done, stuck = wait(futures, timeout=120, return_when=FIRST_EXCEPTION)
        if stuck:
            for process in pool._processes.values():
                process.kill()
            raise next(filter(None, (future.exception() for future in done)), TimeoutError())
        results = [future.result() for future in futures]
        return cloudpickle.loads(results[0])


def _as_rank(rank, parallelism, rendezvous, function):
    torch.set_num_threads(1)
    Megatron.start(trainer_settings(parallelism=parallelism), rank, rendezvous)
    return cloudpickle.dumps(cloudpickle.loads(function)())
