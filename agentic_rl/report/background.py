"""The process in which a running job's report is written."""

import os
import signal
import sys
from pathlib import Path

from agentic_rl.errors import UserError
from agentic_rl.report.run_files import REPORT_FILE


def _write(run_dir: Path) -> None:
    os.nice(10)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that no scratch file is left
    from agentic_rl.report.html import write_report

    try:
        write_report([run_dir], run_dir / REPORT_FILE)
    except UserError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _write(Path(sys.argv[1]))
