"""Loaded by every Python process that a test starts."""

import gc
import os
import signal
import time

# They are hundreds and live for seconds, of which searching modules for garbage would take a fifth.
gc.set_threshold(200_000)

if "NETWORK_LOG" in os.environ:
    import watch_network  # noqa: F401

if "CHAOS_MARK" in os.environ:  # this signal stands for a kernel or a mount that never answers
    signal.signal(signal.SIGRTMIN, lambda *_: time.sleep(10**6))
