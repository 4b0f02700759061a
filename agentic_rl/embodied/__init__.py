"""Policies that act in simulators and on robots. No other kind of job imports this."""

from agentic_rl.embodied.controller import load_policy
from agentic_rl.embodied.policies.base import ActionPolicy, Sample, Scores
from agentic_rl.embodied.spaces import Spaces

__all__ = ["ActionPolicy", "Sample", "Scores", "Spaces", "load_policy"]
