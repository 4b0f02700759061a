"""Errors that the user can act on."""


class UserError(Exception):
    """A problem whose message says all that is needed; the command shows no traceback."""
