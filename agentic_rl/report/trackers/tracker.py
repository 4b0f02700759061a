"""One tracker, fed by a thread so that the run never waits for it, and continued by a resume."""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from queue import SimpleQueue
from threading import Thread
from time import monotonic
from typing import Any

from agentic_rl.report.trackers.process import TrackerError, TrackerProcess
from agentic_rl.runtime.log import logger

FORMAT_VERSION = 1
Row = dict[str, float]  # a step's metrics, with `step`
_STARTS = 3  # of its process, in one run


@dataclass(frozen=True)
class Bookmark:
    run_id: str | None = None
    last_row: Row | None = None
    missed: tuple[float, ...] = ()  # steps that it failed to take

    @classmethod
    def read(cls, file: Path) -> "Bookmark":
        if not file.exists():
            return cls()
        try:
            saved = json.loads(file.read_bytes())
            if saved["format"] != FORMAT_VERSION:
                raise ValueError(f"it has format {saved['format']}")
            return cls(saved["run_id"], saved["last_row"], tuple(saved.get("missed", ())))
        except (ValueError, KeyError, TypeError) as error:
            raise OSError(f"cannot read {file} ({error}); delete it to start anew") from error

    def write(self, file: Path) -> None:
        scratch = file.with_suffix(".partial")
        scratch.write_text(json.dumps({"format": FORMAT_VERSION, **asdict(self)}))
        scratch.replace(file)

    def lacks(self, row: Row) -> bool:
        """Whether the row is yet to be sent. The last one grows if a resume evaluates its step."""
        last = self.last_row
        if not last or row["step"] > last["step"] or row["step"] in self.missed:
            return True
        return row["step"] == last["step"] and row.keys() != last.keys()


@dataclass(frozen=True)
class TrackerSettings:
    folder: Path
    project: str
    run_name: str
    config: dict[str, Any]
    timeout_s: float


class Tracker:
    """Sends steps to one tracker from a thread. Only the constructor raises, with an OSError."""

    def __init__(self, name: str, settings: TrackerSettings, resumes: bool) -> None:
        self._name, self._settings = name, settings
        self._folder = settings.folder / name
        self._log, self._file = map(self._folder.with_suffix, (".log", ".json"))
        self._folder.mkdir(parents=True, exist_ok=True)
        if not resumes:
            self._file.unlink(missing_ok=True)
        self._at_start = self._bookmark = Bookmark.read(self._file)
        self._rows: SimpleQueue[Row | None] = SimpleQueue()
        self._unsent: dict[float, Row] = {}  # by step, in order
        self._refused: dict[float, Row] = {}  # while it took others; tried again at the end
        self._calling_since: float | None = None
        self._warned: set[str] = set()
        self._run_failed = self._is_abandoned = self._is_ending = False
        self._process = TrackerProcess(name, self._log)
        self._thread = Thread(target=self._feed, name=f"tracker {name}", daemon=True)
        self._thread.start()

    def catch_up(self, rows: list[Row]) -> None:
        for row in filter(self._at_start.lacks, rows):
            self.add(row)

    def add(self, row: Row) -> None:
        if self._thread.is_alive():
            self._rows.put(row)
        if self._silent_s() > self._settings.timeout_s:
            self._warn("has not answered", f"for {self._settings.timeout_s:g} s; its steps wait")

    def finish(self, failed: bool) -> None:
        self._run_failed = failed
        self._rows.put(None)

    def wait(self, since: float) -> None:
        """Waits for the last steps to be sent. Time already spent silent counts as waiting."""
        timeout_s = self._settings.timeout_s
        self._thread.join(timeout_s - max(monotonic() - since, self._silent_s()))
        if self._thread.is_alive():
            self._warn("was stopped", f"as it had not finished after {timeout_s:g} s")

    def abandon(self) -> None:
        self._is_abandoned = True
        self._process.kill()

    def _feed(self) -> None:
        """Sends the steps. A process that dies or cannot open its run restarts with the next."""
        for _ in range(_STARTS - 1):
            if self._use_process() or self._is_ending:
                return
            self._take()
            if self._is_abandoned:
                return
            try:
                self._process = TrackerProcess(self._name, self._log)
            except OSError as error:
                self._warn("did not start", f"({error})")
                return
        self._use_process()

    def _use_process(self) -> bool:
        """Sends all the steps. Returns whether it got to the run's end."""
        what = "did not start"
        if self._bookmark.run_id:
            what = f"could not continue its run, which deleting {self._file} would give up"
        try:
            self._open()
            what = "stopped"
            self._send_unsent()
            while not self._is_ending:
                self._take()
                self._send_unsent()
            for row in list(self._refused.values()):
                self._send(row)
            if missed := self._bookmark.missed:
                self._warn("is missing steps", f"from step {min(missed)}, {len(missed)} in all")
            what = "did not finish"
            self._call("finish", failed=self._run_failed)
            return True
        except (TrackerError, OSError) as error:
            self._warn(what, f"({error})")
            return False
        finally:
            self._process.close()

    def _take(self) -> None:
        """Waits for the next step, or for the run's end."""
        if row := self._rows.get():
            self._unsent[row["step"]] = row
        self._is_ending = row is None

    def _send_unsent(self) -> None:
        """Sends waiting steps in order, so an outage costs two calls a step and leaves no gap."""
        rows = list(self._unsent.values())
        if all(map(self._send, rows)) or len(self._unsent) < 2 or not self._send(rows[-1]):
            return
        # The tracker works, so a step that fails again must not hold up the others.
        for row in list(self._unsent.values()):
            self._send(row)
        self._refused |= self._unsent
        self._unsent.clear()

    def _open(self) -> None:
        settings = self._settings
        run_id = self._call(
            "open",
            folder=self._folder,
            project=settings.project,
            run_name=settings.run_name,
            config=settings.config,
            run_id=self._bookmark.run_id,
        )
        self._mark(run_id=run_id)

    def _send(self, row: Row) -> bool:
        step, last = row["step"], self._bookmark.last_row
        others = tuple(missed for missed in self._bookmark.missed if missed != step)
        try:
            self._call("log", step=step, metrics={k: row[k] for k in row if k != "step"})
        except TrackerError as error:
            if not self._process.is_alive:
                raise
            self._warn("failed to take a step", f"and gets it again later (step {step}: {error})")
            self._mark(missed=(*others, step))
            return False
        self._unsent.pop(step, None)
        self._refused.pop(step, None)
        is_late = step in self._bookmark.missed and last and last["step"] > step
        self._mark(last_row=last if is_late else row, missed=others)
        return True

    def _call(self, method: str, **arguments: Any) -> str:
        self._calling_since = monotonic()
        try:
            return self._process.call(method, **arguments)
        finally:
            self._calling_since = None

    def _silent_s(self) -> float:
        since = self._calling_since
        return monotonic() - since if since else 0.0

    def _mark(self, **changes: Any) -> None:
        self._bookmark = replace(self._bookmark, **changes)
        self._bookmark.write(self._file)

    def _warn(self, what: str, detail: str) -> None:
        """Warns once for each kind of trouble."""
        if what not in self._warned and not self._is_abandoned:
            self._warned.add(what)
            logger.warning(f"the {self._name} tracker {what} {detail}; see {self._log}")
