"""Train LLM agents with reinforcement learning."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from agentic_rl import rewards, tools
    from agentic_rl.agents.chat import Chat
    from agentic_rl.agents.dialogue import ContextFullError, Reply
    from agentic_rl.agents.external import run_command
    from agentic_rl.agents.loops import Game, play, use_tools
    from agentic_rl.app.python_api import Run, train
    from agentic_rl.compat.agentsdk.api import BaseEngineWrapper, Step, StepTrajectory, Trajectory
    from agentic_rl.compat.agentsdk.memory import MemoryConfig, MemorySummary
    from agentic_rl.core.tool_call import ToolCall
    from agentic_rl.data.sampler import TaskSampler
    from agentic_rl.errors import UserError
    from agentic_rl.methods.base import Experience, GradientMethod
    from agentic_rl.methods.tempo.agent import play_segment
    from agentic_rl.models.config import ModelSpec
    from agentic_rl.models.family import ModelFamily
    from agentic_rl.samplers.backend import SamplerBackend

__all__ = [
    "BaseEngineWrapper",
    "Chat",
    "ContextFullError",
    "Experience",
    "Game",
    "GradientMethod",
    "MemoryConfig",
    "MemorySummary",
    "ModelFamily",
    "ModelSpec",
    "Reply",
    "Run",
    "SamplerBackend",
    "Step",
    "StepTrajectory",
    "TaskSampler",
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
    "BaseEngineWrapper": "compat.agentsdk.api",
    "Step": "compat.agentsdk.api",
    "StepTrajectory": "compat.agentsdk.api",
    "Trajectory": "compat.agentsdk.api",
    "MemoryConfig": "compat.agentsdk.memory",
    "MemorySummary": "compat.agentsdk.memory",
    "Chat": "agents.chat",
    "ContextFullError": "agents.dialogue",
    "Reply": "agents.dialogue",
    "Game": "agents.loops",
    "play": "agents.loops",
    "play_segment": "methods.tempo.agent",
    "Experience": "methods.base",
    "GradientMethod": "methods.base",
    "ModelSpec": "models.config",
    "ModelFamily": "models.family",
    "SamplerBackend": "samplers.backend",
    "run_command": "agents.external",
    "use_tools": "agents.loops",
    "TaskSampler": "data.sampler",
    "ToolCall": "core.tool_call",
    "train": "app.python_api",
    "Run": "app.python_api",
    "UserError": "errors",
}


def __getattr__(name: str) -> Any:
    if name in ("rewards", "tools"):
        return importlib.import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
