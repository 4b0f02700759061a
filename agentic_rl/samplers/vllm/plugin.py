"""What vLLM runs early in each of its processes, through an entry point."""

import os
import pickle
from collections.abc import Iterator
from importlib import import_module
from typing import Any
from urllib.parse import parse_qs, urlparse

import psutil
from torch.distributed import Store

from agentic_rl.devices.rendezvous import Rendezvous, lengthen_default_timeouts
from agentic_rl.devices.vllm_patches import keep_expert_biases_exact
from agentic_rl.runtime import heartbeat
from agentic_rl.samplers.vllm.ascend_routes import replace_recorder

OWNER_VARIABLE = "AGENTIC_RL_VLLM_OWNER"
_STORE_VARIABLE = "AGENTIC_RL_VLLM_STORE"


def adapt_engine() -> None:
    """Adapts a process of our own engine. Other programs' have no owner, and are left alone."""
    if (pid := int(os.environ.get(OWNER_VARIABLE, os.getpid()))) == os.getpid():
        return
    heartbeat.attach()
    heartbeat.beat_while(_CompileProgress(psutil.Process(pid)))
    lengthen_default_timeouts()  # vLLM has no setting for its device groups'
    keep_expert_biases_exact()
    if type(import_module("vllm.platforms").current_platform).__module__.startswith("vllm_ascend"):
        replace_recorder()
    # Its workers would meet at a TCP store that listens on every interface, and takes pickles.
    import_module("torch.distributed.rendezvous")._rendezvous_handlers["tcp"] = _own_store


def meet_at(rendezvous: Rendezvous, replica: str) -> None:
    """Says where the processes of the engine that starts next make their groups."""
    os.environ[_STORE_VARIABLE] = pickle.dumps((rendezvous, replica)).hex()


def run_engine_core(*args: Any, **kwargs: Any) -> None:
    """An engine's process. vLLM's own joins its peers before it loads any plugin."""
    import_module("vllm.plugins").load_general_plugins()
    import_module("vllm.v1.engine.core").EngineCoreProc.run_engine_core(*args, **kwargs)


class _CompileProgress:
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


def _own_store(url: str, **_: object) -> Iterator[tuple[Store, int, int]]:
    """Yields a store, a rank and a size, as torch asks. The URL's port only names the group."""
    rendezvous, replica = pickle.loads(bytes.fromhex(os.environ[_STORE_VARIABLE]))
    parts = urlparse(url)
    rank, size = (int(parse_qs(parts.query)[key][0]) for key in ("rank", "world_size"))
    yield rendezvous.store(f"{replica}-{parts.port}", size), rank, size
