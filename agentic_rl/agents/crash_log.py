"""A file that outlives a rollout worker, and says what it was doing when it ended."""

import asyncio
import faulthandler
import mmap
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from time import monotonic

from agentic_rl.core.loop import EpisodeId

_MARK = struct.Struct("??qq")  # whether there is an episode, then its id
_BEAT_S = 0.5
_LEAST_PATIENCE_S = 5.0  # a busy machine can stall a process for less
_TRACEBACK_LINES = 12
_OURS = str(Path(__file__).parent)


@dataclass(frozen=True)
class CrashReport:
    """What a dead worker's crash log says."""

    episode: EpisodeId | None  # the one that was running
    was_blocked: bool
    traceback: str


class CrashLog:
    """A worker's crash log. The kernel and faulthandler write it, even if Python is stuck."""

    def __init__(self, file: Path, patience_s: float) -> None:
        self._file = file.open("xb+")
        self._file.write(bytes(_MARK.size))
        self._file.flush()
        self._mark = mmap.mmap(self._file.fileno(), _MARK.size)
        self._patience_s = max(patience_s, _LEAST_PATIENCE_S) + 2 * _BEAT_S
        self._last_beat = -_BEAT_S
        faulthandler.enable(self._file)

    def watch(self) -> None:
        """From now on, the process exits if this event loop stands still for too long."""
        self._beat()
        asyncio.get_running_loop().call_later(_BEAT_S, self.watch)

    def running(self, episode: EpisodeId | None) -> None:
        self._beat()
        _MARK.pack_into(self._mark, 0, bool(episode), *episode or (False, 0, 0))

    def _beat(self) -> None:
        if monotonic() - self._last_beat >= _BEAT_S:  # each one costs a new thread
            self._last_beat = monotonic()
            faulthandler.dump_traceback_later(self._patience_s, exit=True, file=self._file)


def recover(file: Path) -> CrashReport:
    """Read what the last owner left, if anything, and make room for the next."""
    data = file.read_bytes() if file.exists() else b""
    file.unlink(missing_ok=True)
    has_episode, *episode = _MARK.unpack_from(data.ljust(_MARK.size, b"\0"))
    dump = data[_MARK.size :].decode(errors="replace")
    return CrashReport(
        EpisodeId(*episode) if has_episode else None,
        was_blocked=dump.startswith("Timeout"),
        traceback=_agents_frames(dump),
    )


def _agents_frames(dump: str) -> str:
    """The frames, outermost first, of the thread that crashed or else the first in an agent."""
    threads = re.findall(r"(?m)^(Current thread|Thread) 0x.*\n((?:  .*\n)*)", dump)
    crashed = [frames for title, frames in threads if title == "Current thread"]
    in_an_agent = [frames for _, frames in threads if _OURS in frames]
    frames = next(iter(crashed + in_an_agent), "")
    above_ours = [line for line in frames.partition(_OURS)[0].splitlines() if ", line " in line]
    return "\n".join(reversed(above_ours[:_TRACEBACK_LINES]))
