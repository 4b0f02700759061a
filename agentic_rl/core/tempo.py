"""What TEMPO's algorithm and its agents tell each other."""

from dataclasses import dataclass, field
from typing import Any

ORDER_KEY = "tempo"  # in a training task, and in an episode's notes


@dataclass(frozen=True)
class Order:
    """From the algorithm, in the task: what to play."""

    segment_turns: int
    value_samples: int  # for the state where a segment ends
    critic_tokens: int
    max_return: float
    warm_up_answers: int = 0  # for each boundary of a whole game; 0 plays one segment
    state: dict[str, Any] | None = None  # None begins the game


@dataclass(frozen=True)
class Verdict:
    """A reply that the model gave as critic, to be trained."""

    turn: int  # of the episode
    value: float | None  # None if it gave none
    boundary: int = 0  # the moves before the state that it judged
    outcome: float | None = None  # what was earned from there; None leaves it to the group's mean


@dataclass(frozen=True)
class Report:
    """From the agent, in the episode's notes."""

    verdicts: list[Verdict] = field(default_factory=list)
    end: dict[str, Any] | None = None  # a state from which the game can go on
