"""The `report` command."""

import argparse
from pathlib import Path

from agentic_rl.report.html import write_report
from agentic_rl.report.run_files import REPORT_FILE


def report(flags: argparse.Namespace) -> None:
    file = _destination(flags.output, flags.runs, flags.step)
    write_report(flags.runs, file, flags.step)
    print(f"The report is {file}")


def _destination(output: str | None, runs: list[Path], steps: list[int]) -> Path:
    if output and not output.endswith("/") and not Path(output).is_dir():
        return Path(output)
    folder = Path(output or (runs[0] if len(runs) == 1 else "."))
    # A page of a few steps must not replace the whole run's, nor be replaced by training.
    return folder / (f"report_step_{steps[0]}.html" if steps else REPORT_FILE)
