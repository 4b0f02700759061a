"""Errors that the user can act on."""

from agentic_rl.runtime.redaction import redacted_error


class UserError(Exception):
    """A problem whose message says all that is needed; the command shows no traceback."""

    def __init__(self, *args: object) -> None:
        """Secrets are hidden here, as the message may go to a process that does not know them."""
        super().__init__(*(redacted_error(a) if isinstance(a, str) else a for a in args))


class ProcessDiedError(UserError):
    """One of the run's processes has died. That is no episode's fault, so its work is redone."""

    def __init__(self, role: str, cause: str) -> None:
        super().__init__(role, cause)
        self.role, self.cause = role, cause

    def __str__(self) -> str:
        return f"a {self.role} process died ({self.cause})"


class RewardModelDiedError(ProcessDiedError):
    """The trainer never waits for that process, so it can save before the run restarts."""


class StoppedError(UserError):
    """The run was asked to stop, and has saved all its finished steps."""

    def __str__(self) -> str:
        return "stopped on request; the same command resumes"


class GraderError(Exception):
    """The grader could not decide. That is not a wrong answer, so it has no score."""
