"""What a policy sees and does, and how that maps to a Gymnasium environment's spaces."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from agentic_rl.errors import UserError

Array = NDArray[Any]
Arrays = dict[str, Array]
STATE, INSTRUCTION = "state", "instruction"
_UTF8_BYTES = 4  # the most that one character takes


@dataclass(frozen=True)
class Part:
    """One leaf of an observation."""

    path: tuple[str | int, ...]
    kind: Literal["numbers", "choice", "image", "text"]
    shape: tuple[int, ...]  # of a choice, the number of its values; of a text, its most bytes
    start: int = 0  # a choice's lowest value

    @cached_property
    def key(self) -> str:
        """Where it goes in what the policy sees."""
        if self.kind == "image":
            return "/".join(map(str, ("image", *self.path)))
        return INSTRUCTION if self.kind == "text" else STATE

    def encode(self, observation: Any, count: int | None) -> Array:
        """Returns [count, ...], or with no count a single environment's value."""
        lead = () if count is None else (count,)
        try:
            for name in self.path:
                observation = observation[name]
        except (LookupError, TypeError):
            raise UserError(f"{self} is missing, though its space has it") from None
        if self.kind == "text":
            texts = [observation] if count is None else observation
            return np.stack([self._bytes(text) for text in texts]).reshape(*lead, -1)
        value = as_array(observation)
        if value.shape != (shape := lead if self.kind == "choice" else lead + self.shape):
            raise UserError(f"{self} has the shape {value.shape}, but its space says {shape}")
        if self.kind == "image":
            if value.dtype != np.uint8:
                raise UserError(f"{self} is {value.dtype}, but its space says uint8")
            return value
        if self.kind == "choice":
            value = value[..., None] == self.start + np.arange(self.shape[0])
        return value.astype(np.float32).reshape(*lead, -1)

    def _bytes(self, text: str) -> Array:
        if len(encoded := text.encode()) > self.shape[0]:
            raise UserError(f"{self} is longer than its space's max_length")
        return np.frombuffer(encoded.ljust(self.shape[0], b"\0"), np.uint8)

    def __str__(self) -> str:
        return "observation" + "".join(f"[{name!r}]" for name in self.path)


@dataclass(frozen=True)
class Spaces:
    """A policy sees `state`, `image...` and `instruction`. It picks one of `choices`, or gives
    `action_size` numbers, of which -1 and 1 are the action's bounds."""

    parts: tuple[Part, ...]
    choices: int = 0
    first_choice: int = 0
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    action_shape: tuple[int, ...] = ()

    @classmethod
    def of(cls, observations: Any, actions: Any) -> "Spaces":
        from gymnasium import spaces

        parts = tuple(_parts(observations, ()))
        if sum(part.kind == "text" for part in parts) > 1:
            raise UserError("the observation space has several texts; join them into one")
        if isinstance(actions, spaces.Discrete):
            return cls(parts, int(actions.n), int(actions.start))
        if not isinstance(actions, spaces.Box) or actions.dtype.kind != "f":
            raise UserError(f"the action space is {actions}; give a Discrete or a Box of floats")
        if not actions.is_bounded() or (actions.low >= actions.high).any():
            raise UserError(f"the action space {actions} needs finite bounds, low below high")
        low, high = (tuple(bound.ravel().tolist()) for bound in (actions.low, actions.high))
        return cls(parts, low=low, high=high, action_shape=actions.shape)

    @property
    def state_size(self) -> int:
        return sum(math.prod(part.shape) for part in self.parts if part.key == STATE)

    @property
    def images(self) -> dict[str, tuple[int, ...]]:
        """The height, width and channels of each image, by its key."""
        return {part.key: part.shape for part in self.parts if part.kind == "image"}

    @property
    def has_instruction(self) -> bool:
        return any(part.kind == "text" for part in self.parts)

    @property
    def action_size(self) -> int:
        return len(self.low) or 1

    def encode(self, observation: Any, count: int | None = None) -> Arrays:
        """Returns what the policy sees of one observation, or of a batch of `count`."""
        seen: Arrays = {}
        for part in self.parts:
            value, key = part.encode(observation, count), part.key
            seen[key] = np.concatenate([seen[key], value], -1) if key in seen else value
        return seen

    def to_env(self, actions: Array) -> Array:
        """From the policy's [..., action_size] to the environment's own actions."""
        if self.choices:
            return actions[..., 0].astype(np.int64) + self.first_choice
        low, high = self._bounds
        scaled = np.minimum(np.maximum(low + (actions + 1) * ((high - low) / 2), low), high)
        return scaled.reshape(*actions.shape[:-1], *self.action_shape)

    def from_env(self, action: Any) -> Array:
        """Returns [action_size], for one of the environment's own actions."""
        action = as_array(action)
        if action.shape != self.action_shape:
            raise UserError(
                f"an action has the shape {action.shape}, but its space says {self.action_shape}"
            )
        if self.choices:
            return np.array([action - self.first_choice], np.float32)
        low, high = self._bounds
        return (2 * (action.ravel() - low) / (high - low) - 1).clip(-1, 1).astype(np.float32)

    @cached_property
    def _bounds(self) -> tuple[Array, Array]:
        return np.array(self.low, np.float32), np.array(self.high, np.float32)

    def __str__(self) -> str:
        seen = ", ".join(f"{part} ({part.kind}, {list(part.shape)})" for part in self.parts)
        bounds = f"{self.action_size} number(s) from {list(self.low)} to {list(self.high)}"
        return f"{seen}, and actions of {f'{self.choices} choices' if self.choices else bounds}"


def as_array(value: Any) -> Array:
    """A batched simulator may give tensors on its device."""
    return value.detach().cpu().numpy() if hasattr(value, "detach") else np.asarray(value)


def joined(parts: list[Arrays]) -> Arrays:
    return {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}


def _parts(space: Any, path: tuple[str | int, ...]) -> Iterator[Part]:
    from gymnasium import spaces

    if isinstance(space, spaces.Dict | spaces.Tuple):
        inner = space.spaces
        for name, own in inner.items() if isinstance(inner, Mapping) else enumerate(inner):
            yield from _parts(own, (*path, name))
    elif isinstance(space, spaces.Discrete):
        yield Part(path, "choice", (int(space.n),), int(space.start))
    elif isinstance(space, spaces.Text):
        yield Part(path, "text", (_UTF8_BYTES * space.max_length,))
    elif isinstance(space, spaces.Box | spaces.MultiBinary | spaces.MultiDiscrete):
        is_image = space.dtype == np.uint8 and len(space.shape) == 3
        yield Part(path, "image" if is_image else "numbers", space.shape)
    else:
        raise UserError(f"the observation space has a {space}, which has no fixed size")
