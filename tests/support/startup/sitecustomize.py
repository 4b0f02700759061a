"""Loaded by every Python process that a test starts."""

import atexit
import gc
import os

# They are hundreds and live for seconds, of which searching modules for garbage would take a third.
gc.set_threshold(200_000)
atexit.register(gc.freeze)

if "NETWORK_LOG" in os.environ:
    import watch_network  # noqa: F401
