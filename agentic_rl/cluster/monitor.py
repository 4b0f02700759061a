"""Looking at one machine's watched processes from outside: their progress and their stacks."""

import faulthandler
import os
import re
import signal
import socket
import threading
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import psutil

from agentic_rl.cluster import reaper
from agentic_rl.cluster.reaper import Process
from agentic_rl.cluster.variables import with_variables
from agentic_rl.runtime import heartbeat
from agentic_rl.runtime.log import logger
from agentic_rl.runtime.stopwatch import Stopwatch

# Importing, and reading or writing weights in a library's code, show only as bytes. An idle process
# moves far fewer than this.
_LEAST_BYTES_PER_S = 2**16
_DUMP_S = 3.0
_INNERMOST_FRAMES = 8
_PACKAGE = str(Path(__file__).parents[1])


class Member(NamedTuple):
    """An actor, with the processes that it has started."""

    role: str
    number: int

    def file(self, folder: Path) -> Path:
        return folder / f"{self.role} {self.number}"


@dataclass(frozen=True)
class Stack:
    member: Member
    place: str  # its host and process id
    text: str


def poll_interval_s(limit_s: float) -> float:
    return min(limit_s / 8, 5.0)


def join_run() -> bool:
    """An actor calls this first. Returns whether a watchdog is watching it."""
    reaper.mark_children()
    if is_watched := heartbeat.attach():
        _outlast_sigterm()
    return is_watched


def _outlast_sigterm() -> None:
    """Makes this actor outlast SIGTERM, which the driver acts on. Its children get it as usual.

    They would inherit a blocked or ignored signal, and `signal.signal` needs the main thread.
    """
    faulthandler.register(signal.SIGTERM, os.open(os.devnull, os.O_WRONLY), all_threads=False)
    os.register_at_fork(after_in_child=lambda: faulthandler.unregister(signal.SIGTERM))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


class Monitor:
    """A member's processes are known by the heartbeat file, in `folder`, that they were given."""

    def __init__(self, folder: Path, own: Member | None = None) -> None:
        """This process counts among those of `own`."""
        self._folder, self._own = folder, own
        self._beats: dict[Member, bytes] = {}
        self._bytes: dict[Process, tuple[int, int]] = {}
        self._read_at = time.monotonic()

    def stalled(self, members: Collection[Member]) -> set[Member]:
        """Returns the members with no progress since the last call. A dead one is left to Ray."""
        beats = {member: self._read_beats(member) for member in members}
        silent = [member for member in members if beats[member] == self._beats.get(member, b"")]
        families, now = self._families(silent) if silent else {}, time.monotonic()
        counts = {p: _byte_counts(p) for family in families.values() for p in family}
        least = _LEAST_BYTES_PER_S * (now - self._read_at)

        def moves_bytes(process: Process) -> bool:
            pairs = zip(counts[process], self._bytes.get(process, (0, 0)), strict=True)
            return sum(abs(new - old) for new, old in pairs) >= least

        def is_stalled(member: Member) -> bool:
            if not (family := families[member]):
                return not beats[member]  # it has yet to start
            return any(map(_is_frozen, family)) or not any(map(moves_bytes, family))

        found = set(filter(is_stalled, silent))
        self._beats, self._bytes, self._read_at = beats, counts, now
        return found

    def stacks(self, members: Collection[Member]) -> list[Stack]:
        """One for each process that can show one. A frozen process is thawed for this."""
        host, asked, found = socket.gethostname(), [], []
        for member, family in self._families(members).items():
            files = {p: heartbeat.stack_file(member.file(self._folder), p.pid) for p in family}
            if not family:
                found.append(Stack(member, host, "(no process)"))
            for process in [p for p in family if files[p].exists() or _is_frozen(p)] or family:
                with suppress(psutil.NoSuchProcess):
                    title, file = _title(process), files[process]
                    start = _ask_for_stack(process, file)
                    asked.append((member, f"{host}, pid {process.pid}", title, file, start))
        deadline = time.monotonic() + _DUMP_S
        for member, place, title, file, start in asked:
            frames = "" if start is None else _frames(_read_dump(file, start, deadline))
            found.append(Stack(member, place, f"{title}\n{frames or '  (no Python stack)'}"))
        return found

    def end(self, members: Collection[Member]) -> None:
        """Kills their processes, and returns once those are gone."""
        reaper.kill_all(lambda: set().union(*self._families(members).values()))
        for member in members:
            file = member.file(self._folder)
            for old in (file, *self._folder.glob(f"{file.name}.*.stack")):
                old.unlink(missing_ok=True)

    def _families(self, members: Iterable[Member]) -> dict[Member, set[Process]]:
        everyone, roots = reaper.living(), defaultdict(list)
        for process in everyone:
            roots[process.variables.get(heartbeat.FILE_VARIABLE)].append(process)
        families = {
            member: reaper.with_descendants(roots[str(member.file(self._folder))], everyone)
            for member in members
        }
        if self._own:
            families[self._own] |= {process for process in everyone if process.pid == os.getpid()}
        return families

    def _read_beats(self, member: Member) -> bytes:
        file = member.file(self._folder)
        return file.read_bytes() if file.exists() else b""


def describe(stacks: Iterable[Stack]) -> str:
    """Each distinct stack once. The rarest comes first, as the others usually wait for it."""
    groups: dict[tuple[str, str], list[Stack]] = defaultdict(list)
    for stack in sorted(stacks, key=lambda stack: stack.member):
        groups[stack.member.role, stack.text].append(stack)
    lines = []
    for (role, text), same in sorted(groups.items(), key=lambda group: len(group[1])):
        numbers = _ranges(sorted({stack.member.number for stack in same}))
        place = same[0].place if len(same) == 1 else f"{len(same)} processes"
        lines.append(f"{role} {numbers} ({place}): {text}")
    return "\n".join(lines)


def stall_message(who: str, seconds: float, stacks: Iterable[Stack]) -> str:
    return (
        f"{who} made no progress for {seconds:g} s (see run.stall_timeout_s). "
        f"The stacks, innermost call last:\n{describe(stacks)}"
    )


@contextmanager
def exiting_if_stuck(role: str, limit_s: float) -> Iterator[Stopwatch]:
    """Watches the command's own process, which nothing can replace.

    While the stopwatch runs, this process or one that it starts here must make progress.
    """
    own, working, over = Member(role, 0), Stopwatch(), threading.Event()
    interval_s = poll_interval_s(limit_s)

    def watch(monitor: Monitor) -> None:
        quiet_s, worked_s, has_warned = 0.0, 0.0, False
        while not over.wait(interval_s):
            before_s, worked_s = worked_s, working.seconds
            if worked_s == before_s or not monitor.stalled([own]):
                quiet_s, has_warned = 0.0, False
            elif has_warned:  # a round later, as a console that nobody reads also blocks a run
                os.write(2, f"agentic_rl: error: the {role} is stuck; run it again\n".encode())
                os._exit(1)
            elif (quiet_s := quiet_s + interval_s) >= limit_s:
                logger.warning(stall_message(f"the {role}", limit_s, monitor.stacks([own])))
                has_warned = True
                monitor.stalled([own])  # reporting is no progress

    with (
        TemporaryDirectory(dir=os.environ.get(reaper.FOLDER_VARIABLE)) as folder,
        with_variables({heartbeat.FILE_VARIABLE: str(own.file(Path(folder)))}),
    ):
        heartbeat.attach()
        thread = threading.Thread(target=watch, args=[Monitor(Path(folder), own)], daemon=True)
        thread.start()
        try:
            yield working
        finally:
            over.set()
            thread.join()


def _byte_counts(process: Process) -> tuple[int, int]:
    """Returns the bytes read and written, and those in memory, which count a mapped file.

    The monitor's own reads of /proc are no progress, so its process counts only those of a disk.
    """
    moved = resident = 0
    with suppress(psutil.Error, AttributeError):  # some kernels do not count input and output
        resident = process.memory_info().rss
        io = process.io_counters()
        moved = io.read_bytes + io.write_bytes + io.write_chars
        moved += io.read_chars if process.pid != os.getpid() else 0
    return moved, resident


def _is_frozen(process: Process) -> bool:
    return process.state in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)


def _title(process: Process) -> str:
    """Ray's titles name the method that is running, and an engine's which part of it this is."""
    words, status = process.cmdline(), process.state
    title = Path(words[0]).name.strip() if words else process.name()
    if status == psutil.STATUS_DISK_SLEEP:
        return f"{title}, waiting for a disk or a driver"
    return f"{title}, frozen" if _is_frozen(process) else title


def _ask_for_stack(process: Process, file: Path) -> int | None:
    """Where in the file it will begin. None for a process that the signal would kill."""
    if not file.exists():
        return None
    start = file.stat().st_size
    process.send_signal(heartbeat.STACK_SIGNAL)
    process.resume()
    return start


def _read_dump(file: Path, start: int, deadline: float) -> str:
    """Reads a stack dump. It comes in many small writes, and is whole once it stops growing."""
    dump = b""
    while True:
        time.sleep(0.05)
        before, dump = dump, file.read_bytes()[start:]
        if (dump and dump == before) or time.monotonic() > deadline:
            return dump.decode(errors="replace")


def _frames(dump: str) -> str:
    """Returns the frames of the threads in our code, or else of the main one, dumped last."""
    threads = [
        block.splitlines() for block in re.findall(r"(?m)^.*hread 0x.*\n((?:  .*\n)+)", dump)
    ]
    helpers = (heartbeat.__file__, __file__)
    ours = [
        frames
        for frames in threads
        if any(_PACKAGE in frame for frame in frames)
        and not any(helper in frame for frame in frames for helper in helpers)
    ]
    shown = (
        [frame for n, frame in enumerate(frames) if n < _INNERMOST_FRAMES or _PACKAGE in frame]
        for frames in ours or threads[-1:]
    )
    return "\n  and in another thread:\n".join(sorted("\n".join(reversed(f)) for f in shown))


def _ranges(numbers: list[int]) -> str:
    """Such as "0-2, 4"."""
    runs = ([n for _, n in run] for _, run in groupby(enumerate(numbers), lambda p: p[1] - p[0]))
    return ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
