"""The classes that a plugin is written against."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from agentic_rl.agents.outcome import checked_reward

_TIMES = ("reward_time", "env_time", "llm_time", "total_time")
_REQUIRED_METRICS = {"steps", *_TIMES}
_OPTIONAL_METRICS = {"toolcall_reward", "res_reward"}


@dataclass
class Trajectory:
    """One episode as tokens. A response token is trained where its mask is 1."""

    prompt_tokens: Tensor
    response_tokens: Tensor
    response_masks: Tensor
    idx: int = 0  # a sort key: after a stable sort, each run of group size is a group
    trajectory_reward: float = 0.0
    chat_completions: list[dict[str, str]] = field(default_factory=list)
    metrics: dict[str, Any] = field(
        default_factory=lambda: {"steps": 0, **dict.fromkeys(_TIMES, 0.0)}
    )

    def __post_init__(self) -> None:
        self.validate()

    def validate(self) -> None:
        for name in ("prompt_tokens", "response_tokens", "response_masks"):
            tensor = getattr(self, name)
            if not isinstance(tensor, Tensor):
                raise TypeError(f"Trajectory.{name} must be a tensor, not {type(tensor).__name__}")
            if not torch.isfinite(tensor).all():
                raise ValueError(f"Trajectory.{name} holds NaN or infinity")
        if not isinstance(self.idx, int) or self.idx < 0:
            raise ValueError(f"Trajectory.idx must be an integer of at least 0, not {self.idx!r}")
        checked_reward(self.trajectory_reward)
        if not all(isinstance(message, dict) for message in self.chat_completions):
            raise TypeError("Trajectory.chat_completions must be a list of dicts")
        if self.metrics.keys() - _OPTIONAL_METRICS != _REQUIRED_METRICS:
            raise ValueError(
                f"Trajectory.metrics must have the keys {sorted(_REQUIRED_METRICS)}, and may have "
                f"{sorted(_OPTIONAL_METRICS)}; it has {list(self.metrics)}"
            )


@dataclass
class Step:
    """One model call. Only `chat_completions` is trained on: its last message is the reply."""

    chat_completions: list[dict[str, str]] = field(default_factory=list)
    thought: str = ""
    action: Any = None
    observation: Any = None
    model_response: str = ""
    info: dict[str, Any] = field(default_factory=dict)
    reward: float = 0.0
    done: bool = False
    mc_return: float = 0.0


@dataclass
class StepTrajectory(Trajectory):
    """With `agent.stepwise`, its steps are trained in place of its tokens."""

    task: Any = None
    steps: list[Step] = field(default_factory=list)

    def validate(self) -> None:
        super().validate()
        if not self.steps or not all(isinstance(step, Step) for step in self.steps):
            raise ValueError("StepTrajectory.steps must be a non-empty list of Step")
        if not all(isinstance(m, dict) for step in self.steps for m in step.chat_completions):
            raise TypeError("Step.chat_completions must be a list of dicts")


class BaseEngineWrapper(ABC):
    """An agent that runs a whole batch of tasks itself and returns their tokens."""

    # One callable for each sampler, set before `initialize`. Call it, or await its result.
    completions: list[Callable[[dict[str, Any]], Any]] | None = None
    _start_server: Callable[[], str] | None = None

    def __init__(
        self,
        agent_name: str,
        tokenizer: Any,
        sampling_params: dict[str, Any] | None = None,
        max_prompt_length: int = 131072,
        max_response_length: int = 8192,
        n_parallel_agents: int = 8,
        max_steps: int = 5,
    ) -> None:
        self.agent_name = agent_name
        self.tokenizer = tokenizer
        self.sampling_params = sampling_params
        self.max_prompt_length = max_prompt_length
        self.max_response_length = max_response_length
        self.n_parallel_agents = n_parallel_agents
        self.max_steps = max_steps

    @cached_property
    def server_addresses(self) -> list[str] | None:
        """`completions` over HTTP. The server has no key, so it starts only when this is read."""
        return [self._start_server()] if self._start_server else None

    def initialize(self) -> None:  # noqa: B027 (overriding it is optional)
        """Called once, before the first batch."""

    @abstractmethod
    def generate_agent_trajectories_async(self, tasks: list[dict[str, Any]]) -> list[Trajectory]:
        """Return one trajectory for each task. Despite its name, this is a plain method."""
