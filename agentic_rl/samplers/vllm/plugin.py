"""What vLLM runs early in each of its processes, through an entry point."""

import os
import tempfile
import uuid
from importlib import import_module
from pathlib import Path

import psutil

from agentic_rl.devices.rendezvous import lengthen_default_timeouts
from agentic_rl.runtime import heartbeat

OWNER_VARIABLE = "AGENTIC_RL_VLLM_OWNER"


def adapt_engine() -> None:
    """Adapts a process of our own engine. Other programs' have no owner, and are left alone."""
    if (pid := int(os.environ.get(OWNER_VARIABLE, os.getpid()))) == os.getpid():
        return
    heartbeat.attach()
    heartbeat.beat_while(_Lookout(psutil.Process(pid)))
    lengthen_default_timeouts()  # vLLM has no setting for its device groups'
    # Its workers would meet at a TCP store that listens on every interface, and takes pickles.
    for executor in ("uniproc", "multiproc"):
        module = import_module(f"vllm.v1.executor.{executor}_executor")
        vars(module)["get_distributed_init_method"] = _new_file


class _Lookout:
    """Says whether a graph was compiled or captured since it was last asked."""

    def __init__(self, owner: psutil.Process) -> None:
        self._owner = owner
        self._counter = import_module("vllm.compilation.counter").compilation_counter
        self._counts = dict(vars(self._counter))

    def __call__(self) -> bool:
        if not self._owner.is_running():  # the engine would hold its device for ever
            os._exit(1)
        before, self._counts = self._counts, dict(vars(self._counter))
        return before != self._counts


def _new_file(*_: object) -> str:
    return Path(tempfile.gettempdir(), f"agentic_rl-vllm-{uuid.uuid4().hex}").as_uri()
