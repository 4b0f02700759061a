"""Train LLM agents with reinforcement learning."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from agentic_rl import rewards, tools
    from agentic_rl.agents.chat import Chat
    from agentic_rl.agents.dialogue import ContextFullError, Reply
    from agentic_rl.agents.environment import Game, play
    from agentic_rl.agents.outsiders import run_command
    from agentic_rl.agents.plugin.api import BaseEngineWrapper, Step, StepTrajectory, Trajectory
    from agentic_rl.agents.plugin.memory import MemoryConfig, MemorySummary
    from agentic_rl.agents.tempo import play_segment
    from agentic_rl.agents.tool_loop import use_tools
    from agentic_rl.algorithms.experience import Experience
    from agentic_rl.algorithms.method import GradientMethod
    from agentic_rl.cli.from_python.call import Run, train
    from agentic_rl.core.errors import UserError
    from agentic_rl.core.tool_call import ToolCall

__all__ = [
    "BaseEngineWrapper",
    "Chat",
    "ContextFullError",
    "Experience",
    "Game",
    "GradientMethod",
    "MemoryConfig",
    "MemorySummary",
    "Reply",
    "Run",
    "Step",
    "StepTrajectory",
    "ToolCall",
    "Trajectory",
    "UserError",
    "play",
    "play_segment",
    "rewards",
    "run_command",
    "tools",
    "train",
    "use_tools",
]

# Loaded on first use, so that importing the package does not import torch.
_HOMES = {
    "BaseEngineWrapper": "agents.plugin.api",
    "Step": "agents.plugin.api",
    "StepTrajectory": "agents.plugin.api",
    "Trajectory": "agents.plugin.api",
    "MemoryConfig": "agents.plugin.memory",
    "MemorySummary": "agents.plugin.memory",
    "Chat": "agents.chat",
    "ContextFullError": "agents.dialogue",
    "Reply": "agents.dialogue",
    "Game": "agents.environment",
    "play": "agents.environment",
    "play_segment": "agents.tempo",
    "Experience": "algorithms.experience",
    "GradientMethod": "algorithms.method",
    "run_command": "agents.outsiders",
    "use_tools": "agents.tool_loop",
    "ToolCall": "core.tool_call",
    "train": "cli.from_python.call",
    "Run": "cli.from_python.call",
    "UserError": "core.errors",
}


def __getattr__(name: str) -> Any:
    if name in ("rewards", "tools"):
        return importlib.import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
