"""OpenEnv apps, made with the real library."""

import os
import random

from fastapi import FastAPI
from fastmcp import FastMCP
from fastmcp.exceptions import ToolError
from openenv.core.env_server import Action, Environment, Observation, State, create_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation


class Move(Action):
    steps: int
    fault: str = ""


class Place(Observation):
    place: int
    goal: int


class Walk(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None, goals=1000, is_seeded=True):
        self._place, self._goal = 0, random.Random(seed if is_seeded else None).randint(1, goals)
        return Place(place=0, goal=self._goal, metadata={"hint": "secret"})

    def step(self, action):
        if action.fault == "raise":
            raise RuntimeError("the walk broke")
        if action.fault == "die":
            os._exit(1)
        self._place += action.steps
        place = "nowhere" if action.fault == "observation" else self._place
        is_there = self._place == self._goal
        return Place(place=place, goal=self._goal, done=is_there, reward=1 if is_there else -0.25)


class Safe(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        tools, self._is_open = FastMCP("safe"), False

        @tools.tool
        def turn(code: int) -> str:
            """Try a code."""
            if code < 0:
                raise ToolError("a code is positive")
            self._is_open = 7 / code == 1
            return "open" if self._is_open else "shut"

        super().__init__(tools)

    def reset(self, seed=None):
        return Observation(metadata={"message": "Open the safe."})

    async def step_async(self, action, **options):
        observation = await super().step_async(action, **options)
        observation.done, observation.reward = self._is_open, float(self._is_open)
        return observation

    def _step_impl(self, action, **options):
        raise NotImplementedError


walk = create_app(Walk, Move, Place, max_concurrent_envs=2)
safe = create_app(Safe, CallToolAction, CallToolObservation, max_concurrent_envs=8)
app = FastAPI()
app.mount("/walk", walk)
app.mount("/safe", safe)
