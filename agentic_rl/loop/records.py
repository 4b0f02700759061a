"""The run directory's history: metrics, timelines, episodes and their advantages."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from agentic_rl.core.advantages import Advantages
from agentic_rl.core.episode import Episode
from agentic_rl.core.loop import Metrics
from agentic_rl.loop.episode_json import as_bytes
from agentic_rl.loop.timeline import Timeline
from agentic_rl.runtime.files import flush, replacing, write_lines, writing


class Records:
    def __init__(self, run_dir: Path) -> None:
        self._metrics = run_dir / "metrics.jsonl"
        self._timelines = run_dir / "traces/timeline.jsonl"
        self._episodes = run_dir / "episodes"
        self._evaluations = run_dir / "eval"
        self._advantages = run_dir / "advantages"

    def add_metrics(self, step: int, metrics: Metrics) -> None:
        _append(self._metrics, {"step": step, **metrics})

    def add_timeline(self, step: int, timeline: Timeline) -> None:
        with writing(self._timelines):
            self._timelines.parent.mkdir(exist_ok=True)
        _append(self._timelines, {"step": step, **timeline.as_json()})

    def flush(self) -> None:
        """Syncs the metrics to disk, so that a power cut cannot leave a checkpoint without them."""
        with writing(self._metrics):
            flush(self._metrics)

    def add_episodes(self, step: int, episodes: list[Episode], *, evaluation: bool = False) -> None:
        folder = self._evaluations if evaluation else self._episodes
        write_episodes(folder / f"step_{step:06d}.jsonl", episodes)

    def add_advantages(self, step: int, advantages: Advantages) -> None:
        with replacing(self._advantages / f"step_{step:06d}.npz") as scratch:
            advantages.save(scratch)

    def metrics(self) -> list[dict[str, float]]:
        return _rows(self._metrics)

    def steps_without_metrics(self, first: int, last: int) -> list[int]:
        return sorted(set(range(first, last + 1)) - {row["step"] for row in self.metrics()})

    def has(self, step: int, key: str) -> bool:
        return any(row["step"] == step and key in row for row in self.metrics())

    def amend(self, step: int, metrics: Metrics) -> None:
        """Adds to a step's row, or begins it anew if it was lost."""
        rows = {row["step"]: row for row in self.metrics()}
        rows[step] = rows.get(step, {"step": step}) | metrics
        write_lines(self._metrics, rows.values())

    def forget_from(self, step: int) -> None:
        """Drop the steps that are about to be run again."""
        write_lines(self._metrics, [row for row in self.metrics() if row["step"] < step])
        if self._timelines.exists():
            write_lines(self._timelines, [r for r in _rows(self._timelines) if r["step"] < step])
        # Advantages first, so that none is ever left beside other episodes than its own.
        kinds = {self._advantages: "npz", self._episodes: "jsonl", self._evaluations: "jsonl"}
        for folder, suffix in kinds.items():
            for file in folder.glob(f"step_[0-9]*.{suffix}"):
                if (number := file.stem.removeprefix("step_")).isdigit() and int(number) >= step:
                    file.unlink()


def write_episodes(file: Path, episodes: list[Episode]) -> None:
    with replacing(file) as scratch, scratch.open("wb") as opened:
        opened.writelines(as_bytes(episode) + b"\n" for episode in episodes)


def _append(file: Path, row: dict[str, Any]) -> None:
    with writing(file), file.open("a", encoding="utf-8") as opened:
        opened.write(json.dumps(row) + "\n")


def _rows(file: Path) -> list[dict[str, Any]]:
    """Returns the rows that can be read. A power cut may have cut or zeroed others."""
    content, rows = file.read_bytes() if file.exists() else b"", []
    for line in re.split(rb"[\n\0]+", content):
        with suppress(ValueError, LookupError, TypeError, RecursionError):
            if isinstance((row := json.loads(line))["step"], int):
                rows.append(row)
    return rows
