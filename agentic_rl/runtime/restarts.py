"""How often a run may replace its processes."""

from collections import Counter

from agentic_rl.errors import ProcessDiedError, UserError
from agentic_rl.runtime.log import logger


class Restarts:
    """Counts restarts since the last new step, so that only a run that gets nowhere stops."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.is_stopping = False
        self._furthest_step = 0
        self._counts: Counter[object] = Counter()

    def reached(self, step: int) -> None:
        if step > self._furthest_step:
            self._furthest_step = step
            self._counts.clear()

    def forbid(self) -> None:
        """Allow no more, as the run was told to stop. That signal may have ended its processes."""
        self.is_stopping = True

    def allow(self, death: ProcessDiedError, remedy: str, *, of: object) -> None:
        """Warn of a restart, or raise if `of`, the thing to restart, has had too many."""
        if self.is_stopping:
            raise UserError(f"{death} as the run was stopping; the same command resumes") from death
        self._counts[of] += 1
        if self._counts[of] > self.limit:
            raise UserError(
                f"{death}, and run.max_restarts ({self.limit}) allows no more before a new step"
            ) from death
        logger.warning(f"{death}; {remedy}")
