"""The error that all graders share."""


class GraderError(Exception):
    """The grader could not decide. That is not a wrong answer, so it has no score."""
