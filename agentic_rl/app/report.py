"""The `report` command."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from agentic_rl.report.live_report import REPORT_FILE


def report(argv: Sequence[str]) -> None:
    flags = _parser().parse_intermixed_args(argv)
    from agentic_rl.report.html import write_report

    file = _destination(flags.output, flags.runs, flags.step)
    write_report(flags.runs, file, flags.step)
    print(f"The report is {file}")


def _destination(output: str | None, runs: list[Path], steps: list[int]) -> Path:
    if output and not output.endswith("/") and not Path(output).is_dir():
        return Path(output)
    folder = Path(output or (runs[0] if len(runs) == 1 else "."))
    # A page of a few steps must not replace the whole run's, nor be replaced by training.
    return folder / (f"report_step_{steps[0]}.html" if steps else REPORT_FILE)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="agentic_rl report",
        description="Write one page with the runs' curves and episodes. It opens offline.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "runs", nargs="+", type=Path, metavar="RUN_DIR", help="several are overlaid"
    )
    parser.add_argument(
        "-o",
        "--output",
        metavar="FILE",
        help=f"by default {REPORT_FILE}: in RUN_DIR for one run, and here for several",
    )
    parser.add_argument(
        "--step",
        action="append",
        type=int,
        default=[],
        metavar="N",
        help="take episodes from this step only, into report_step_N.html; may be repeated",
    )
    return parser
