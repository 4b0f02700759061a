"""The agent for a job that brings only verl's `compute_score`: one reply to the row's prompt."""

import inspect
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from agentic_rl.agents.chat import Chat
from agentic_rl.agents.outcome import InvalidRewardError
from agentic_rl.compat.verl.score_processes import ScoreProcesses
from agentic_rl.core.episode import Task

ARGUMENTS = ("data_source", "solution_str", "ground_truth", "extra_info")


def is_score_function(value: Any) -> bool:
    is_function = callable(value) and not isinstance(value, type)
    return is_function and "solution_str" in inspect.signature(value).parameters


@dataclass(frozen=True)
class ScoreAgent:
    function: Callable[..., Any]
    processes: ScoreProcesses  # for it, unless it is async
    prompt_column: str = "prompt"

    async def __call__(self, task: Task, chat: Chat, /, **options: Any) -> Any:
        prompt, graded_by = task.get(self.prompt_column), task.get("reward_model")
        if not prompt or not isinstance(graded_by, dict) or "ground_truth" not in graded_by:
            raise ValueError(
                f"a row in verl's layout has {self.prompt_column} and reward_model.ground_truth; "
                f"this one has {', '.join(task)}"
            )
        if task.get("images") or task.get("videos"):
            raise ValueError("this row has images or videos, for which you must write an agent")
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        reply = await chat.complete(messages)
        extra = {"num_turns": 2, **(task.get("extra_info") or {})}  # verl counts the prompt too
        # The reply has its thought, as verl's format rewards look for that.
        values = (task.get("data_source"), reply.raw_text, graded_by["ground_truth"], extra)
        result = await self._score(dict(zip(ARGUMENTS, values, strict=True)), options)
        if not isinstance(result, dict):
            return result
        if "score" not in result:
            raise InvalidRewardError(f"compute_score gave a dict with no score: {result!r:.80}")
        chat.log(**{str(k): v for k, v in result.items() if k != "score" and _is_finite(v)})
        return result["score"]

    async def _score(self, given: dict[str, Any], options: dict[str, Any]) -> Any:
        parameters = inspect.signature(self.function).parameters
        if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            given = {name: value for name, value in given.items() if name in parameters}
        if inspect.iscoroutinefunction(self.function):
            return await self.function(**given, **options)
        return await self.processes.call(given | options)


def _is_finite(value: Any) -> bool:
    """verl's functions also return texts, such as the answer that they found."""
    return isinstance(value, numbers.Real | np.bool_) and bool(np.isfinite(float(value)))
