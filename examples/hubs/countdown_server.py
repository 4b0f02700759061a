"""A small OpenEnv server, in the place of one from the hub. The player counts down by turns."""

import random
import re
from typing import Any

from openenv.core.env_server import Action, Environment, Observation, State, create_app

TURNS = 3


class Say(Action):
    text: str


class Question(Observation):
    question: str


class Countdown(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    _number = _turn = 0

    def reset(self, seed: int | None = None, highest: int = 999, **_: Any) -> Question:
        self._number, self._turn = random.Random(seed).randint(TURNS, highest), 0
        return self._question(reward=0)

    def step(self, action: Say, **_: Any) -> Question:
        self._number, self._turn = self._number - 1, self._turn + 1
        is_right = re.findall(r"\d+", action.text)[-1:] == [str(self._number)]
        return self._question(reward=is_right / TURNS)

    def _question(self, reward: float) -> Question:
        question = f"Which number comes just before {self._number}?"
        return Question(question=question, reward=reward, done=self._turn == TURNS)

    @property
    def state(self) -> State:
        return State(step_count=self._turn)


app = create_app(Countdown, Say, Question, max_concurrent_envs=64)
