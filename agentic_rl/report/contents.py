"""What a report holds of each run."""

import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

from agentic_rl.errors import UserError
from agentic_rl.report.curves import curves, totals
from agentic_rl.report.run_files import RunFiles
from agentic_rl.report.sample import Budget, Sampling
from agentic_rl.report.spelling import find_speller
from agentic_rl.runtime.run_record import HELD_OUT_SCORE, read_record

# For a whole report. Up to these, it is written in seconds and opens at once.
_TRAINING = Budget(episodes=4000, characters=12_000_000)
_HELD_OUT = Budget(episodes=2000, characters=6_000_000)


def describe_runs(run_dirs: Sequence[Path], only_steps: Collection[int]) -> list[dict[str, Any]]:
    runs = [RunFiles(folder) for folder in dict.fromkeys(d.resolve() for d in run_dirs)]
    if missing := set(only_steps).difference(*(run.steps("episodes") for run in runs)):
        raise UserError(f"--step: no episodes of step {min(missing)} are saved")
    shared = os.path.commonpath([run.folder.parent for run in runs])
    return [
        {"name": str(run.folder.relative_to(shared)), **_describe(run, len(runs), only_steps)}
        for run in runs
    ]


def _describe(run: RunFiles, among: int, only_steps: Collection[int]) -> dict[str, Any]:
    rows, speller = run.metrics(), find_speller(run)
    sampling, record = Sampling(run, speller), read_record(run.folder)
    since = record.comparable_from(HELD_OUT_SCORE)
    failing = [row["step"] for row in rows if row.get("episodes/failed")]
    return {
        "config": run.config,
        "steps": max((row["step"] for row in rows), default=0),
        "curves": curves(rows),
        "totals": totals(rows),
        "training": sampling.training(_TRAINING.shared_by(among), failing, only_steps),
        "heldOut": sampling.held_out(_HELD_OUT.shared_by(among), only_steps, since),
        "rescoredFrom": record.rescored_from,
        "hasTokenizer": speller is not None,
        "problems": list(run.problems.values()),
    }
