"""A file that outlives a rollout worker, and says which episode was running when it ended."""

import faulthandler
import mmap
import re
import struct
from dataclasses import dataclass
from pathlib import Path

from agentic_rl.core.rollout import EpisodeId

_MARK = struct.Struct("??qq")  # whether there is an episode, then its id
_TRACEBACK_LINES = 12
_OURS = str(Path(__file__).parent)


@dataclass(frozen=True)
class Wreck:
    episode: EpisodeId | None
    was_blocked: bool
    traceback: str


class BlackBox:
    """Written by the kernel and by faulthandler, which work while Python is stuck or crashing."""

    def __init__(self, file: Path) -> None:
        self._file = file.open("xb+")
        self._file.write(bytes(_MARK.size))
        self._file.flush()
        self._mark = mmap.mmap(self._file.fileno(), _MARK.size)
        faulthandler.enable(self._file)

    def running(self, episode: EpisodeId | None) -> None:
        _MARK.pack_into(self._mark, 0, bool(episode), *episode or (False, 0, 0))

    def exit_unless_called_within(self, seconds: float) -> None:
        faulthandler.dump_traceback_later(seconds, exit=True, file=self._file)


def recover(file: Path) -> Wreck:
    """Read what the last owner left, if anything, and make room for the next."""
    data = file.read_bytes() if file.exists() else b""
    file.unlink(missing_ok=True)
    has_episode, *episode = _MARK.unpack_from(data.ljust(_MARK.size, b"\0"))
    dump = data[_MARK.size :].decode(errors="replace")
    # Of all the threads, the one that runs episodes, down to where our own frames begin.
    threads = re.split(r"(?:Current t|T)hread 0x.*\n", dump)
    frames = next((text for text in threads if "event_loop.py" in text), "")
    own = [
        line for line in frames.partition("event_loop.py")[0].splitlines()[:-1] if _OURS not in line
    ]
    return Wreck(
        EpisodeId(*episode) if has_episode else None,
        was_blocked=dump.startswith("Timeout"),
        traceback="\n".join(reversed(own[:_TRACEBACK_LINES])),
    )
