"""Loaded by every Python process that a test starts."""

import gc
import os

# They are hundreds and live for seconds, of which searching modules for garbage would take a fifth.
gc.set_threshold(200_000)

if "NETWORK_LOG" in os.environ:
    import watch_network  # noqa: F401
