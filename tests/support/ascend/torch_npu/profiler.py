"""It refuses a second process at the same time."""

import fcntl
from pathlib import Path


def tensorboard_trace_handler(dir_name, worker_name):
    return Path(dir_name, f"{worker_name}_ascend_pt")


class profile:
    def __init__(self, *, on_trace_ready):
        self._folder = on_trace_ready

    def start(self):
        self._folder.mkdir(parents=True)
        self._lock = self._folder.with_name(".chip").open("w")
        fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def stop(self):
        self._lock.close()
        (self._folder / "trace_view.json").write_text("[]")
