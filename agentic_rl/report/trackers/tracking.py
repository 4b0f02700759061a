"""All of a run's trackers."""

import re
from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack
from importlib.util import find_spec
from time import monotonic
from typing import Annotated, Literal

from agentic_rl.core.loop import Metrics
from agentic_rl.core.section import Label, OneOrSeveral, Positive, Resume, Section, UnusedIf
from agentic_rl.errors import UserError
from agentic_rl.report.trackers.tracker import Row, Tracker, TrackerSettings
from agentic_rl.runtime.log import logger

TrackerName = Literal["tensorboard", "swanlab", "wandb", "mlflow"]
_PACKAGES = {"mlflow": "mlflow-skinny"}

# Each library's own rule, which it would apply only once the run had begun.
_PROJECT_NAMES = {
    "swanlab": (r"[0-9a-zA-Z_\-+.]{1,100}", "at most 100 ASCII letters, digits and _ - + ."),
    "wandb": (r"[^/\\#?%:]{1,128}", "at most 128 characters, and none of / \\ # ? % :"),
}


class TrackersConfig(Section):
    """The config's `trackers` section."""

    marks = (Resume.OPERATIONAL, UnusedIf("trackers.use", (), because="trackers.use is empty"))

    use: Annotated[tuple[TrackerName, ...], OneOrSeveral] = ()
    project: Label = "agentic_rl"
    run_name: Label | None = None
    timeout_s: Positive = 60.0


def check_trackers(names: Collection[str], project: str) -> None:
    """Raises for what would keep a tracker from starting, as far as that is known offline."""
    # A folder of a tracker's logs in the working directory has a spec too, but with no origin.
    if missing := [name for name in names if not getattr(find_spec(name), "origin", None)]:
        packages = " ".join(_PACKAGES.get(name, name) for name in missing)
        raise UserError(f"trackers.use: {missing[0]} is not installed; run: pip install {packages}")
    for name, (pattern, rule) in _PROJECT_NAMES.items():
        if name in names and not re.fullmatch(pattern, project):
            raise UserError(f"trackers.project: {name} refuses {project!r}; it takes {rule}")


class Tracking:
    def __init__(
        self,
        names: Iterable[str],
        settings: TrackerSettings,
        earlier_rows: Callable[[], list[Row]] | None,
    ) -> None:
        """`earlier_rows` is for a resumed run: those that it will not run again."""
        self._names, self._settings = dict.fromkeys(names), settings
        self._earlier_rows = earlier_rows
        self._trackers: list[Tracker] = []

    def __enter__(self) -> "Tracking":
        for name in self._names:
            try:
                resumes = self._earlier_rows is not None
                self._trackers.append(Tracker(name, self._settings, resumes))
            except OSError as error:
                logger.warning(f"the {name} tracker did not start ({error})")
        return self

    def step_done(self, step: int, metrics: Metrics) -> None:
        self._catch_up()
        for tracker in self._trackers:
            tracker.add({"step": step, **metrics})

    def __exit__(self, error: object, *_: object) -> None:
        with ExitStack() as stack:  # even if Ctrl-C cuts the wait short
            for tracker in self._trackers:
                stack.callback(tracker.abandon)
            self._catch_up()
            now = monotonic()
            for tracker in self._trackers:
                tracker.finish(failed=error is not None)
            for tracker in self._trackers:
                tracker.wait(since=now)

    def _catch_up(self) -> None:
        """Sends the earlier rows, once. Not at the start, as a resume may add to its last row."""
        read, self._earlier_rows = self._earlier_rows, None
        rows = read() if read and self._trackers else []
        for tracker in self._trackers:
            tracker.catch_up(rows)
