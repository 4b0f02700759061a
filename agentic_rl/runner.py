"""The plugin classes, at the second path that AgentSDK's example plugins import them from."""

from agentic_rl.compat.agentsdk.api import BaseEngineWrapper, Step, StepTrajectory, Trajectory

__all__ = ["BaseEngineWrapper", "Step", "StepTrajectory", "Trajectory"]
