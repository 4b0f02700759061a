"""What vLLM runs early in each of its processes, through an entry point."""

import os
import tempfile
import threading
import uuid
from importlib import import_module
from pathlib import Path

import psutil

OWNER_VARIABLE = "AGENTIC_RL_VLLM_OWNER"


def adapt_engine() -> None:
    """Other programs' engines have no owner, and are left alone."""
    if (pid := int(os.environ.get(OWNER_VARIABLE, os.getpid()))) == os.getpid():
        return
    # An engine whose owner is killed would hold its device for ever.
    threading.Thread(target=_exit_after, args=[psutil.Process(pid)], daemon=True).start()
    # Its workers would meet at a TCP store that listens on every interface, and takes pickles.
    for executor in ("uniproc", "multiproc"):
        module = import_module(f"vllm.v1.executor.{executor}_executor")
        vars(module)["get_distributed_init_method"] = _new_file


def _exit_after(owner: psutil.Process) -> None:
    owner.wait()
    os._exit(1)


def _new_file(*_: object) -> str:
    return Path(tempfile.gettempdir(), f"agentic_rl-vllm-{uuid.uuid4().hex}").as_uri()
