"""Train LLM agents with reinforcement learning."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from agentic_rl import rewards
    from agentic_rl.agents.chat import Chat, ContextFullError, Reply
    from agentic_rl.agents.plugin.api import BaseEngineWrapper, Step, StepTrajectory, Trajectory

__all__ = [
    "BaseEngineWrapper",
    "Chat",
    "ContextFullError",
    "Reply",
    "Step",
    "StepTrajectory",
    "Trajectory",
    "rewards",
]

# Loaded on first use, so that importing the package does not import torch.
_HOMES = {
    "BaseEngineWrapper": "agents.plugin.api",
    "Step": "agents.plugin.api",
    "StepTrajectory": "agents.plugin.api",
    "Trajectory": "agents.plugin.api",
    "Chat": "agents.chat",
    "ContextFullError": "agents.chat",
    "Reply": "agents.chat",
}


def __getattr__(name: str) -> Any:
    if name == "rewards":
        return importlib.import_module(f"{__name__}.rewards")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
