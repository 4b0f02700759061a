"""Keeping a run's report current while it trains."""

import os
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from time import monotonic

from agentic_rl.core.loop import Metrics
from agentic_rl.errors import UserError
from agentic_rl.report.run_files import REPORT_FILE, TOKENIZER_FILE
from agentic_rl.runtime.log import logger

_LEAST_REST_S, _MOST_REST_S = 30.0, 600.0
_REST_PER_WRITE = 50  # times as long as the write took


class LiveReport:
    """Rewrites the report in another process, so no step waits for the interpreter's lock."""

    def __init__(self, run_dir: Path, model_folder: Path | None = None) -> None:
        self._run_dir, self._model_folder = run_dir, model_folder
        self._changed = threading.Condition()
        self._is_stale = self._is_over = self._has_warned = False
        self._writer: subprocess.Popen[str] | None = None
        self._thread = threading.Thread(target=self._keep, name="report", daemon=True)

    def __enter__(self) -> "LiveReport":
        self._attempt(self._copy_tokenizer)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        with self._changed:
            self._is_over = True
            self._changed.notify()
            if self._writer:
                self._writer.terminate()
        self._thread.join()
        self._attempt(lambda: _write(self._run_dir))

    def step_done(self, step: int, metrics: Metrics) -> None:
        with self._changed:
            self._is_stale = True
            self._changed.notify()

    def _keep(self) -> None:
        rest = _LEAST_REST_S
        while self._await_news(rest):
            started = monotonic()
            self._attempt(self._write_apart)
            rest = min(_MOST_REST_S, max(_LEAST_REST_S, _REST_PER_WRITE * (monotonic() - started)))

    def _await_news(self, rest_s: float) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._is_over, rest_s)
            self._changed.wait_for(lambda: self._is_over or self._is_stale)
            self._is_stale = False
            return not self._is_over

    def _write_apart(self) -> None:
        with self._changed:
            if self._is_over:
                return
            self._writer = subprocess.Popen(
                [sys.executable, "-m", __name__, self._run_dir.absolute()],
                stdin=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                text=True,
                start_new_session=True,  # Ctrl-C is for the driver
            )
        complaint = self._writer.communicate()[1].strip().rpartition("\n")[2]
        if (status := self._writer.returncode) and not self._is_over:
            raise ChildProcessError(complaint or f"its writer ended with status {status}")

    def _copy_tokenizer(self) -> None:
        """Copies the model's tokenizer, so that the run's ids can be read on any machine."""
        if self._model_folder and (source := self._model_folder / TOKENIZER_FILE).is_file():
            shutil.copyfile(source, self._run_dir / TOKENIZER_FILE)

    def _attempt(self, work: Callable[[], None]) -> None:
        """Does the work, and warns if it fails. Failures in a row draw one warning."""
        try:
            work()
        except Exception as error:  # whatever it is, the run matters more
            if not self._has_warned:
                logger.warning(f"{REPORT_FILE} is not up to date: {str(error) or repr(error)}")
            self._has_warned = True
        else:
            self._has_warned = False


def _write(run_dir: Path) -> None:
    from agentic_rl.report.html import write_report

    write_report([run_dir], run_dir / REPORT_FILE)


if __name__ == "__main__":  # the writer's process
    os.nice(10)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that no scratch file is left
    try:
        _write(Path(sys.argv[1]))
    except UserError as error:
        sys.exit(str(error))
