"""Progress on the console: a line for each step, and on a terminal a live bar below them."""

import os
from collections import deque
from datetime import timedelta
from statistics import fmean
from time import monotonic

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from agentic_rl.core.loop import Metrics

_SHOWN = {
    "reward/mean": "reward {:.3f}",
    "policy/loss": "loss {:.3f}",
    "eval/reward": "eval {:.3f}",
    "eval/failed": "({:d} failed, counted as misses)",
    "logprob_gap/max": "gap {:.0e}",
    "library/lessons": "lessons {:d}",
    "episodes/failed": "failed {:d}",
    "episodes/overflowed": "overflowed {:d}",
    "episodes/untrained": "untrained {:d}",
    "time/step": "{:.1f} s",
}
_ONLY_IF_ANY = ("/failed", "/overflowed", "/untrained")
_RECENT_STEPS = 10


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Rich would exit. But Ctrl-C also ends the `tee` that reads us, and the run must save."""
        with open(os.devnull, "w") as nowhere:  # noqa: PTH123
            os.dup2(nowhere.fileno(), self.file.fileno())


class ConsoleProgress:
    def __init__(self, steps: int | None, done: int, console: Console | None = None) -> None:
        self._steps = steps
        self._console = console or _Console()
        self._durations: deque[float] = deque(maxlen=_RECENT_STEPS)
        self._step_started: float | None = None
        self._bar = Progress(
            TextColumn("{task.description:<8}"),
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.fields[status]}"),
            console=self._console,
            transient=True,
            refresh_per_second=2,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("start", total=steps, completed=done, status="")

    def __enter__(self) -> "ConsoleProgress":
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def phase(self, name: str) -> None:
        self._step_started = self._step_started or monotonic()
        self._bar.update(self._task, description=name)

    def step_done(self, step: int, metrics: Metrics) -> None:
        worth_showing = {k: v for k, v in metrics.items() if v or not k.endswith(_ONLY_IF_ANY)}
        if "reward/mean" in metrics:  # a policy gradient's loss says nothing
            worth_showing.pop("policy/loss", None)
        shown = {k: form.format(metrics[k]) for k, form in _SHOWN.items() if k in worth_showing}
        left = self._time_left(step)
        count = f"step {step}/{self._steps}" if self._steps else f"step {step}"
        self.print("  ".join([count, *shown.values(), left]).rstrip())
        status = "  ".join(
            filter(None, (*map(shown.get, ("reward/mean", "episodes/failed")), left))
        )
        self._bar.update(self._task, completed=step, status=status)

    def _time_left(self, step: int) -> str:
        """The time left, from recent steps by the clock, so evaluation and saving count too."""
        now = monotonic()
        started, self._step_started = self._step_started or now, now
        if not self._steps or step in (0, self._steps):
            return ""
        self._durations.append(now - started)
        return f"{timedelta(seconds=round(fmean(self._durations) * (self._steps - step)))} left"

    def print(self, line: str) -> None:
        self._console.print(line, markup=False, highlight=False, emoji=False, soft_wrap=True)
