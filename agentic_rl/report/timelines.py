"""The steps whose timelines the page shows."""

from collections.abc import Collection
from typing import Any

from agentic_rl.report.run_files import TIMELINE_FILE, RunFiles
from agentic_rl.report.sample import spread

_MOST_STEPS = 1000
_SLOWEST_STEPS = 20


def timelines(run: RunFiles, only_steps: Collection[int]) -> dict[str, Any]:
    """Steps from across the run, with the slowest and any that were asked for."""
    every = run.rows(TIMELINE_FILE, _checked)
    slowest = sorted(every, key=lambda step: every[step]["seconds"])[-_SLOWEST_STEPS:]
    steps = {*spread(list(every), _MOST_STEPS), *slowest, *every.keys() & set(only_steps)}
    return {"steps": [every[step] for step in sorted(steps)], "count": len(every)}


def _checked(row: dict[str, Any]) -> dict[str, Any]:
    if (version := row["format_version"]) != 1:
        raise ValueError(f"it has format {version!r}; upgrade agentic_rl to read it")
    return {
        "step": int(row["step"]),
        "seconds": _amount(row["seconds"]),
        "spans": {name: _pairs(spans) for name, spans in row["spans"].items()},
        "totals": {name: _amount(seconds) for name, seconds in row["totals"].items()},
        "groups": _groups(row["groups"]),
        "later": None if row["later_groups"] is None else _groups(row["later_groups"]),
    }


def _groups(saved: dict[str, Any]) -> dict[str, Any]:
    return {"count": int(saved["count"]), "finished": _pairs(saved["finished"])}


def _pairs(saved: list[Any]) -> list[tuple[float, float]]:
    return [(_amount(first), _amount(second)) for first, second in saved]


def _amount(value: float) -> float:
    if not 0 <= value < float("inf"):
        raise ValueError(f"{value} is neither a time nor a count")
    return value
