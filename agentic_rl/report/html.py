"""One page that holds its data, its scripts and its chart library."""

import gzip
import hashlib
import json
import os
from base64 import b64encode
from collections.abc import Collection, Sequence
from datetime import datetime, timezone
from importlib.metadata import distribution
from pathlib import Path
from string import Template
from typing import Any

from agentic_rl.errors import UserError
from agentic_rl.report.curves import Row, curves, totals
from agentic_rl.report.labels import labels
from agentic_rl.report.run_files import RunFiles
from agentic_rl.report.sample import Budget, Sampling
from agentic_rl.report.seeds import mean_curves, seed_sets
from agentic_rl.report.spelling import find_speller
from agentic_rl.report.timelines import timelines
from agentic_rl.runtime.run_record import HELD_OUT_SCORE, read_record

_PAGE = Path(__file__).with_name("page")
_SCRIPTS = (
    *("dom", "view", "search", "browser", "charts", "summary", "curves", "cards"),
    *("episodes", "held_out", "timeline", "videos", "config", "main"),
)
_SIGNATURE = b'<meta name="generator" content="agentic_rl report">'
# For a whole report. Up to these, it is written in seconds and opens at once.
_TRAINING = Budget(episodes=4000, characters=12_000_000)
_HELD_OUT = Budget(episodes=2000, characters=6_000_000)


def write_report(run_dirs: Sequence[Path], file: Path, only_steps: Collection[int] = ()) -> None:
    written = datetime.now(timezone.utc).isoformat(timespec="seconds")
    page = _page({"written": written, "runs": describe_runs(run_dirs, only_steps)})
    try:
        _check_replaceable(file)
        _replace(file, page)
    except OSError as error:
        raise UserError(f"cannot write {file}: {error.strerror or error}") from error


def _page(data: dict[str, Any]) -> str:
    """The page's HTML. Its data is in base64, so no model's or user's text passes for markup."""
    packed = gzip.compress(json.dumps(data, allow_nan=False, separators=(",", ":")).encode(), 4)
    plotly = distribution("plotly").locate_file("plotly/package_data/plotly.min.js")
    library = Path(str(plotly)).read_text("utf-8")
    script = "\n".join((_PAGE / f"{name}.js").read_text("utf-8") for name in _SCRIPTS)
    return Template((_PAGE / "index.html").read_text("utf-8")).substitute(
        allowed_scripts=f"{_digest(library)} {_digest(script)}",
        style=(_PAGE / "style.css").read_text("utf-8"),
        data=b64encode(packed).decode(),
        library=library,
        script=script,
    )


def _digest(script: str) -> str:
    return f"'sha256-{b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"


def _check_replaceable(file: Path) -> None:
    if file.is_file():
        with file.open("rb") as opened:
            head = opened.read(1024)
        if head and _SIGNATURE not in head:
            raise UserError(f"{file} is not a report, and would be overwritten; move it away")
    elif file.exists():
        raise UserError(f"{file} is not a plain file, so cannot be replaced by a report")


def _replace(file: Path, page: str) -> None:
    """Replaces the file atomically, as a browser may read it while two processes write it."""
    file.parent.mkdir(parents=True, exist_ok=True)
    scratch = file.with_name(f".{file.name}.{os.getpid()}")
    try:
        scratch.write_text(page, "utf-8")
        scratch.replace(file)
    finally:
        scratch.unlink(missing_ok=True)


def describe_runs(run_dirs: Sequence[Path], only_steps: Collection[int]) -> list[dict[str, Any]]:
    runs = [RunFiles(folder) for folder in dict.fromkeys(d.resolve() for d in run_dirs)]
    if missing := set(only_steps).difference(*(run.steps("episodes") for run in runs)):
        raise UserError(f"--step: no episodes of step {min(missing)} are saved")
    shared = os.path.commonpath([run.folder.parent for run in runs])
    names = [str(run.folder.relative_to(shared)) for run in runs]
    rows = [run.metrics() for run in runs]
    described = [
        {"name": name, "label": label, **_describe(run, own, len(runs), only_steps)}
        for run, own, name, label in zip(runs, rows, names, labels(names), strict=True)
    ]
    for members in seed_sets([run.config for run in runs]):  # the first holds their mean
        means = mean_curves([rows[n] for n in members])
        described[members[0]]["seeds"] = {"runs": members, "curves": means}
    return described


def _videos(run: RunFiles) -> list[tuple[int, str]]:
    """An embodied run's first and last, each with its step."""
    files = {step: file.with_suffix(".webp") for step, file in run.steps("eval").items()}
    steps, found = [step for step, file in files.items() if file.exists()], []
    for step in dict.fromkeys(steps[:1] + steps[-1:]):
        with run.reading(files[step]):
            found.append((step, b64encode(files[step].read_bytes()).decode()))
    return found


def _describe(
    run: RunFiles, rows: list[Row], among: int, only_steps: Collection[int]
) -> dict[str, Any]:
    speller = find_speller(run)
    sampling, record = Sampling(run, speller), read_record(run.folder)
    since = record.comparable_from(HELD_OUT_SCORE)
    failing = [row["step"] for row in rows if row.get("episodes/failed")]
    return {
        "config": run.config,
        "steps": max((row["step"] for row in rows), default=0),
        # Fewer than that in a run that branched from another's checkpoint.
        "trainedSteps": sum("time/step" in row or "episodes/total" in row for row in rows),
        "curves": curves(rows),
        "totals": totals(rows),
        "training": sampling.training(_TRAINING.shared_by(among), failing, only_steps),
        "heldOut": sampling.held_out(_HELD_OUT.shared_by(among), only_steps, since),
        "timelines": timelines(run, only_steps),
        "videos": _videos(run),
        "rescoredFrom": record.rescored_from,
        "hasTokenizer": speller is not None,
        "problems": list(run.problems.values()),
    }
