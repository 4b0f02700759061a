"""An engine whose owner is killed would hold its device for ever, unless it watches."""

import os
import threading

import psutil

OWNER_VARIABLE = "AGENTIC_RL_VLLM_OWNER"


def exit_with_owner() -> None:
    """vLLM's entry point, called early in each of its processes. Other programs' have no owner."""
    if (pid := int(os.environ.get(OWNER_VARIABLE, os.getpid()))) != os.getpid():
        threading.Thread(target=_exit_after, args=[psutil.Process(pid)], daemon=True).start()


def _exit_after(owner: psutil.Process) -> None:
    owner.wait()
    os._exit(1)
