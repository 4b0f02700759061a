"""Loaded by every Python process that a test starts."""

import gc
import os
import signal
import time
import traceback
from pathlib import Path

# They are hundreds and live for seconds, of which searching modules for garbage would take a fifth.
gc.set_threshold(200_000)

if "NETWORK_LOG" in os.environ:
    import watch_network  # noqa: F401


def block_if_in_a_call(_, frame):
    """Stands for a kernel or a mount that never answers. An idle actor waits on neither."""
    if any("/agentic_rl/cluster/" in f.f_code.co_filename for f, _ in traceback.walk_stack(frame)):
        signal.signal(signal.SIGRTMIN, signal.SIG_IGN)
        Path(os.environ["CHAOS_BLOCKED"]).touch()
        time.sleep(10**6)


if "CHAOS_MARK" in os.environ:
    signal.signal(signal.SIGRTMIN, block_if_in_a_call)
