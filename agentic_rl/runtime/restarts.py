"""How often a run may replace its processes."""

from collections import Counter

from agentic_rl.errors import ProcessDiedError, UserError
from agentic_rl.runtime.log import logger


class Restarts:
    """A long run may lose any number of processes, but one that gets nowhere must stop."""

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
        """For a run that was told to stop. The same signal may have ended its processes."""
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
