"""All that follows a run as it trains: the console, the report and the trackers."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from agentic_rl.app.saved_config import AnyConfig
from agentic_rl.core.loop import Metrics, Progress
from agentic_rl.loop.config import ENDLESS
from agentic_rl.loop.records import Records
from agentic_rl.report.live_report import LiveReport
from agentic_rl.report.progress import ConsoleProgress
from agentic_rl.report.trackers.tracker import TrackerSettings
from agentic_rl.report.trackers.tracking import Tracking
from agentic_rl.runtime.log import printed_by
from agentic_rl.runtime.redaction import redacted, without_secrets


@contextmanager
def watching(config: AnyConfig, done: int, model_folder: Path | None = None) -> Iterator[Progress]:
    run = config.run
    with (
        ConsoleProgress(None if run.steps == ENDLESS else run.steps, done) as console,
        printed_by(console.print),
        _tracking(config, done) as tracking,
        LiveReport(run.dir, model_folder) as report,
    ):
        yield _Watchers(console, report, tracking)


def _tracking(config: AnyConfig, done: int) -> Tracking:
    keys, run_dir = config.trackers, config.run.dir
    settings = TrackerSettings(
        folder=run_dir / "trackers",
        project=keys.project,
        run_name=redacted(keys.run_name or run_dir.name),
        config=without_secrets(config.flat()),
        timeout_s=keys.timeout_s,
    )

    def earlier_rows() -> list[dict[str, float]]:
        return [row for row in Records(run_dir).metrics() if row["step"] <= done]

    return Tracking(keys.use, settings, earlier_rows if done else None)


@dataclass(frozen=True)
class _Watchers:
    console: ConsoleProgress
    report: LiveReport
    tracking: Tracking

    def phase(self, name: str) -> None:
        self.console.phase(name)

    def step_done(self, step: int, metrics: Metrics) -> None:
        for watcher in (self.console, self.report, self.tracking):
            watcher.step_done(step, metrics)
