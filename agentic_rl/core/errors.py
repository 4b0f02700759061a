"""Errors that the user can act on."""


class UserError(Exception):
    """A problem whose message says all that is needed; the command shows no traceback."""


class ProcessDiedError(UserError):
    """No fault of an episode's, so its work is done again."""

    def __init__(self, role: str, cause: str) -> None:
        super().__init__(role, cause)
        self.role, self.cause = role, cause

    def __str__(self) -> str:
        return f"a {self.role} process died ({self.cause})"
