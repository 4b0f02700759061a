"""Keeping the model of the best evaluation, and telling when none has been better for long."""

import asyncio
import itertools
from dataclasses import asdict, dataclass
from pathlib import Path

from agentic_rl.core.loop import Metrics
from agentic_rl.core.model import Learners
from agentic_rl.errors import UserError
from agentic_rl.loop.config import RunConfig
from agentic_rl.runtime.files import flush, read_object, replacing, write_object, writing
from agentic_rl.runtime.log import logger
from agentic_rl.runtime.run_record import HELD_OUT_SCORE, read_record

BEST_FOLDER, BEST_FILE = "best", "best.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Kept:
    step: int
    metric: str  # as in `run.keep_best`
    value: float
    scoring: int  # the run's `held_out_scoring` at the time

    @classmethod
    def read(cls, folder: Path) -> "Kept | None":
        """Returns what a `best/` folder holds, or None if it is no such folder."""
        if not (keys := read_object(folder / BEST_FILE)) or "format_version" not in keys:
            return None
        if (version := keys.pop("format_version")) != FORMAT_VERSION:
            raise UserError(f"{folder / BEST_FILE} has format {version}; upgrade agentic_rl")
        return cls(**keys)


class Best:
    """Keeps the model with the best held-out score.

    Its state is the folder and the metrics, so a resume needs nothing more.

    A model that is kept from after the checkpoint stays, until a step that runs again does better.
    """

    def __init__(self, run: RunConfig) -> None:
        self.folder, self._metric, self.patience = (
            run.dir / BEST_FOLDER,
            run.keep_best,
            run.patience,
        )
        self._key = (run.keep_best or "").removeprefix("-")
        self._sign = 1 if self._key == run.keep_best else -1
        self._scoring = read_record(run.dir).held_out_scoring

    @property
    def kept(self) -> Kept | None:
        """None too if it was chosen by another metric, or by another way of scoring."""
        kept = Kept.read(self.folder)
        is_comparable = kept and kept.metric == self._metric and kept.scoring == self._scoring
        return kept if is_comparable else None

    def check_metric(self, metrics: Metrics) -> None:
        if self._metric and self._key not in metrics:
            known = ", ".join(key for key in metrics if key.startswith("eval/"))
            raise UserError(f"run.keep_best: an evaluation has no {self._key}; it has {known}")

    def set_aside(self) -> None:
        """Moves the kept model aside, for a run that starts again.

        It may be the only model that the last attempt left.
        """
        if not (kept := Kept.read(self.folder)):
            return
        names = (self.folder.with_name(f"best_of_attempt_{n}") for n in itertools.count(1))
        with writing(aside := next(name for name in names if not name.exists())):
            self.folder.rename(aside)
        logger.warning(f"the earlier attempt's best model, of step {kept.step}, is now {aside}")

    def is_beaten_by(self, metrics: Metrics) -> bool:
        if self._key not in metrics:
            return False
        return not (kept := self.kept) or self._sign * (metrics[self._key] - kept.value) > 0

    def beats(self, metrics: Metrics) -> bool:
        kept = self.kept
        return bool(kept and self._sign * (kept.value - metrics.get(self._key, kept.value)) > 0)

    async def keep(self, step: int, metrics: Metrics, roles: Learners) -> None:
        kept = Kept(step, self._metric or "", metrics[self._key], self._scoring)
        with replacing(self.folder) as scratch:
            await roles.export(scratch)
            write_object(scratch / BEST_FILE, {"format_version": FORMAT_VERSION, **asdict(kept)})
            await asyncio.to_thread(flush, scratch)

    def is_out_of_patience(self, rows: list[Metrics]) -> bool:
        if not self.patience or not (kept := self.kept):
            return False
        return (
            sum(HELD_OUT_SCORE in row and row["step"] > kept.step for row in rows) >= self.patience
        )
