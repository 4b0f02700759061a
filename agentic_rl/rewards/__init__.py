"""Graders for agents to call."""

from agentic_rl.errors import GraderError
from agentic_rl.rewards.judge import Judge
from agentic_rl.rewards.maths import grade_math
from agentic_rl.rewards.text import grade_exact, grade_f1, grade_format

__all__ = ["GraderError", "Judge", "grade_exact", "grade_f1", "grade_format", "grade_math"]
