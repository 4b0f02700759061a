"""Plugins written for AgentSDK: `BaseEngineWrapper` subclasses that return trajectories."""
