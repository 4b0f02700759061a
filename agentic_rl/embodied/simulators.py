"""A worker's environments, stepped together a chunk at a time."""

import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from agentic_rl.embodied.config import EnvConfig
from agentic_rl.embodied.spaces import STATE, Array, Arrays, Spaces, as_array
from agentic_rl.errors import UserError
from agentic_rl.runtime.load_object import load_function

INTERVENTION = "intervene_action"  # in a step's info: what a person did in the policy's place
Expert = Callable[[Any, Any], Any]  # of an observation and its environment
_SUCCESS = ("success", "is_success")
_LONGEST_LOG = 2**20  # bytes of one episode's actions, beyond which a resume begins a new one
user_function = cache(load_function)


class SimulatorError(UserError):
    """A simulator failed, so what it was collecting is dropped."""


@dataclass
class Tally:
    """An episode so far."""

    seed: int
    reward: float = 0.0
    length: int = 0
    success: bool | None = None  # None if the environment does not say

    def add(self, reward: float, success: Any) -> None:
        self.reward += reward
        self.length += 1
        if success is not None:
            self.success = bool(self.success or success)


class Outcome:
    """What a chunk of actions did in each environment."""

    def __init__(self, actions: Array) -> None:
        self.actions = actions
        self.rewards = np.zeros(actions.shape[:2], np.float32)
        self.executed = np.zeros(actions.shape[:2], bool)
        self.terminated = np.zeros(len(actions), bool)
        self.intervened = np.zeros(len(actions), bool)
        self.finals: dict[int, Arrays] = {}  # the last observation of each episode that ended


class Simulators(ABC):
    spaces: Spaces
    seen: Arrays  # [count, ...]; it changes in place

    def __init__(self, count: int) -> None:
        self.count, self.tallies = count, [Tally(0) for _ in range(count)]

    @abstractmethod
    def begin(self, seeds: Mapping[int, int]) -> None:
        """Begins an episode in each of these environments, whatever state they are in."""

    def go_on(self, seeds: Mapping[int, int]) -> None:
        """As `begin`, for environments whose episodes the last step ended."""
        self.begin(seeds)

    @abstractmethod
    def step(self, actions: Array, active: list[int]) -> Outcome:
        """`actions` is [count, chunk, action size]. Only `active` environments count."""

    @abstractmethod
    def close(self) -> None: ...

    def check_finite(self, outcome: Outcome) -> None:
        states = [seen[STATE] for seen in (self.seen, *outcome.finals.values()) if STATE in seen]
        if not all(np.isfinite(values).all() for values in (outcome.rewards, *states)):
            raise SimulatorError("it gave a reward or an observation that is not finite")


class Separate(Simulators):
    """Gymnasium's own vector environments cannot stop one member in the middle of a chunk."""

    def __init__(self, keys: EnvConfig, count: int, *, renders: bool = False) -> None:
        super().__init__(count)
        rendering = {"render_mode": "rgb_array"} if renders else {}
        self.envs = [_make(keys, **(rendering if n == 0 else {})) for n in range(count)]
        self.spaces = Spaces.of(self.envs[0].observation_space, self.envs[0].action_space)
        self.seen, self._raw = {}, [None] * count
        self.expert: Expert | None = None  # acts in the policy's place
        # Each episode's actions so far. With its seed, they lead a new process to the same state.
        self.logs: list[bytearray | None] = [None] * count

    def begin(self, seeds: Mapping[int, int]) -> None:
        for n, seed in seeds.items():
            with as_simulator_error():
                observation, _ = self.envs[n].reset(seed=seed)
            self._see(n, observation)
            self.tallies[n], self.logs[n] = Tally(seed), bytearray()

    def step(self, actions: Array, active: list[int]) -> Outcome:
        outcome, own = Outcome(actions), self.spaces.to_env(actions)
        with as_simulator_error():
            for n in active:
                for index in range(actions.shape[1]):
                    if has_ended := self._act(n, index, own[n, index], outcome):
                        break
                seen = self._see(n, self._raw[n])
                if has_ended:
                    outcome.finals[n] = {key: value.copy() for key, value in seen.items()}
        self.check_finite(outcome)
        return outcome

    def replay(self, n: int, seed: int, log: bytes) -> bool:
        """Takes an environment through an episode's actions, and says whether it is still on."""
        self.begin({n: seed})
        for action in np.frombuffer(log, np.float32).reshape(-1, self.spaces.action_size):
            if self.step(np.tile(action, (self.count, 1, 1)), [n]).finals:
                return False
        return True

    def frame(self) -> Array:
        with as_simulator_error():
            if (frame := self.envs[0].render()) is None:
                raise UserError("env.video: the environment's render() gave no frame")
        return np.array(frame)

    def close(self) -> None:
        for env in self.envs:
            env.close()

    def _act(self, n: int, index: int, action: Any, outcome: Outcome) -> bool:
        """Returns whether the episode has ended."""
        if self.expert:
            outcome.actions[n, index] = self.spaces.from_env(
                self.expert(self._raw[n], self.envs[n])
            )
            action = self.spaces.to_env(outcome.actions[n, index])
        if (log := self.logs[n]) is not None:
            log += outcome.actions[n, index].tobytes()
            self.logs[n] = log if len(log) <= _LONGEST_LOG else None
        self._raw[n], reward, terminated, truncated, info = self.envs[n].step(action)
        if (executed := info.get(INTERVENTION)) is not None:
            outcome.actions[n, index], outcome.intervened[n] = self.spaces.from_env(executed), True
        self.tallies[n].add(float(reward), info.get(_SUCCESS[0], info.get(_SUCCESS[1])))
        outcome.rewards[n, index], outcome.executed[n, index] = float(reward), True
        outcome.terminated[n] = terminated
        return bool(terminated or truncated)

    def _see(self, n: int, observation: Any) -> Arrays:
        self._raw[n], seen = observation, self.spaces.encode(observation)
        for key, value in seen.items():
            if key not in self.seen:
                self.seen[key] = np.zeros((self.count, *value.shape), value.dtype)
            self.seen[key][n] = value
        return seen


class Batched(Simulators):
    """A `VectorEnv`, in any of its three ways of resetting."""

    def __init__(self, keys: EnvConfig, count: int, chunk: int) -> None:
        super().__init__(count)
        self._env = env = _make(keys, num_envs=count)
        if env.num_envs != count:
            raise UserError(f"env.path was asked for {count} environments, and made {env.num_envs}")
        self.spaces = Spaces.of(env.single_observation_space, env.single_action_space)
        if "autoreset_mode" not in env.metadata:
            raise UserError(
                "env.batched: the simulator's metadata has no autoreset_mode, so its episodes' "
                "last observations cannot be found; set it to a gymnasium.vector.AutoresetMode"
            )
        self._mode = AutoresetMode(env.metadata["autoreset_mode"])
        if chunk > 1 and self._mode != AutoresetMode.DISABLED:
            raise UserError(
                "with policy.chunk above 1, a batched simulator would begin an episode in the "
                "middle of a chunk; make it with AutoresetMode.DISABLED"
            )
        self._resetting: set[int] = set()  # whose next step only resets them

    def begin(self, seeds: Mapping[int, int]) -> None:
        """It has one seed for all, and begins them all."""
        seed = next(iter(seeds.values()))
        self.tallies, self._resetting = [Tally(seed) for _ in range(self.count)], set()
        with as_simulator_error():
            self._see(self._env.reset(seed=seed)[0])

    def go_on(self, seeds: Mapping[int, int]) -> None:
        for n in seeds:
            self.tallies[n] = Tally(self.tallies[n].seed)
        if self._mode == AutoresetMode.NEXT_STEP:
            self._resetting = set(seeds)
        elif self._mode == AutoresetMode.DISABLED:
            self._reset(list(seeds))

    def step(self, actions: Array, active: list[int]) -> Outcome:
        outcome, own = Outcome(actions), self.spaces.to_env(actions)
        going, self._resetting = [n for n in active if n not in self._resetting], set()
        for index in range(actions.shape[1]):
            with as_simulator_error():
                ended = self._act(index, own[:, index], going, outcome)
            going = [n for n in going if n not in outcome.finals]
            # It may not be stepped past an end. If it is active, `go_on` resets it once more.
            if self._mode == AutoresetMode.DISABLED and ended.any():
                self._reset(np.flatnonzero(ended).tolist())
        self.check_finite(outcome)
        return outcome

    def close(self) -> None:
        self._env.close()

    def _act(self, index: int, actions: Array, going: list[int], outcome: Outcome) -> Array:
        observation, *results, info = self._env.step(actions)
        if INTERVENTION in info:
            raise UserError(f"env.batched: only separate environments may report {INTERVENTION}")
        rewards, terminated, truncated = map(as_array, results)
        self._see(observation)
        ended = terminated | truncated
        outcome.rewards[going, index], outcome.executed[going, index] = rewards[going], True
        outcome.terminated[going] = terminated[going]
        now, at_end = _successes(info), _successes(info.get("final_info", info))
        for n in going:
            successes = at_end if ended[n] else now
            self.tallies[n].add(float(rewards[n]), None if successes is None else successes[n])
        if members := [n for n in going if ended[n]]:
            for n, final in zip(members, self._finals(members, info), strict=True):
                outcome.finals[n] = {key: value.copy() for key, value in final.items()}
        return ended

    def _finals(self, members: list[int], info: dict[str, Any]) -> list[Arrays]:
        if self._mode != AutoresetMode.SAME_STEP:
            batch = self.seen
        elif "final_obs" in info:
            return [self.spaces.encode(info["final_obs"][n]) for n in members]
        elif "final_observation" in info:  # ManiSkill's: the whole batch, before any reset
            batch = self.spaces.encode(info["final_observation"], self.count)
        else:
            raise UserError(
                "env.batched: the simulator's autoreset_mode is SAME_STEP, but an episode ended "
                "with neither final_obs nor final_observation in the step's info"
            )
        return [{key: value[n] for key, value in batch.items()} for n in members]

    def _reset(self, members: list[int]) -> None:
        mask = np.isin(np.arange(self.count), members)
        with as_simulator_error():
            self._see(self._env.reset(options={"reset_mask": mask})[0])

    def _see(self, observation: Any) -> None:
        self.seen = self.spaces.encode(observation, self.count)


def open_simulators(
    keys: EnvConfig, count: int, chunk: int, *, renders: bool = False
) -> Simulators:
    return Batched(keys, count, chunk) if keys.batched else Separate(keys, count, renders=renders)


def _successes(info: dict[str, Any]) -> Array | None:
    return next((as_array(info[key]) for key in _SUCCESS if key in info), None)


def _make(keys: EnvConfig, **more: Any) -> Any:
    key, options = "env.id" if keys.id else "env.path", keys.options | more
    limit = {"max_episode_steps": keys.max_episode_steps} if keys.max_episode_steps else {}
    own = keys.path and user_function(keys.path, key)
    try:
        if own:
            env = own(**options)
        else:
            make: Any = gymnasium.make_vec if keys.batched else gymnasium.make
            env = make(keys.id, **options | limit)
    except gymnasium.error.Error as error:
        raise UserError(f"{key}: {error}") from error
    except Exception as error:
        raise UserError(f"{key}: making {keys.name} failed:\n{traceback.format_exc()}") from error
    if not isinstance(env, VectorEnv if keys.batched else gymnasium.Env):
        wanted = "gymnasium.vector.VectorEnv" if keys.batched else "gymnasium.Env"
        hint = "; set env.batched: true" if isinstance(env, VectorEnv) else ""
        raise UserError(f"{key}: {keys.name} gave a {type(env).__name__}, not a {wanted}{hint}")
    if own and limit and isinstance(env, gymnasium.Env):
        return gymnasium.wrappers.TimeLimit(env, **limit)
    return env


@contextmanager
def as_simulator_error() -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:
        raise SimulatorError(traceback.format_exc().strip()) from error
