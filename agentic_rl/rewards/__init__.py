"""Graders for agents to call."""

from agentic_rl.rewards.maths import GraderError, grade_math

__all__ = ["GraderError", "grade_math"]
