"""The `report` command."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from agentic_rl.report.keeper import REPORT_FILE


def report(argv: Sequence[str]) -> None:
    flags = _parser().parse_intermixed_args(argv)
    from agentic_rl.report.html import write_report

    runs = flags.runs
    output = flags.output or (runs[0] if len(runs) == 1 else Path())
    file = output / REPORT_FILE if output.is_dir() else output
    write_report(runs, file, flags.step)
    print(f"The report is {file}")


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
        type=Path,
        metavar="FILE",
        help=f"by default {REPORT_FILE}: in RUN_DIR for one run, and here for several",
    )
    parser.add_argument(
        "--step",
        action="append",
        type=int,
        default=[],
        metavar="N",
        help="take training episodes from this step only; may be repeated",
    )
    return parser
