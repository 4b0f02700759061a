"""A rollout worker: some of the environments, and a copy of the policy that acts in them.

The policy is in the same process, as a call to another would take longer than most simulators'
steps. Workers that share a device overlap one's simulation with another's inference.
"""

import base64
import gc
import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from agentic_rl.cluster.monitor import join_run
from agentic_rl.devices.device import Device
from agentic_rl.embodied.config import EmbodiedConfig
from agentic_rl.embodied.controller import Controller, Description
from agentic_rl.embodied.simulators import (
    Outcome,
    Separate,
    Simulators,
    Tally,
    as_simulator_error,
    open_simulators,
    user_function,
)
from agentic_rl.embodied.spaces import STATE, Array, Arrays, Spaces
from agentic_rl.embodied.transitions import Transitions
from agentic_rl.embodied.video import Video
from agentic_rl.errors import UserError
from agentic_rl.runtime import heartbeat
from agentic_rl.runtime.redaction import redact_console
from agentic_rl.runtime.seeds import derive_seed

Position = list[dict[str, Any]]  # each environment's episode so far, in JSON's types
_LONGEST_EPISODE = 100_000  # steps, for one that must be played to its end


class Weights(NamedTuple):
    version: int
    arrays: Arrays


@dataclass
class Collected:
    transitions: Transitions | None = None
    episodes: list[Tally] = field(default_factory=list)  # that ended
    position: Position = field(default_factory=list)
    video: bytes | None = None


def episode_seed(*path: int | str) -> int:
    """Some simulators take only 31 bits."""
    return derive_seed(*path) >> 32


def describe(config: EmbodiedConfig, spaces: Spaces) -> Description:
    keys = config.algorithm
    return Description(policy=config.policy, spaces=spaces, is_off_policy=keys.is_off_policy)


class _Decision(NamedTuple):
    actions: Array
    logprobs: Array
    draws: Array


class RolloutWorker:
    _is_busy = False

    def join(self) -> None:
        """From now on, the watchdog ends this process if a simulator hangs."""
        redact_console()
        gc.freeze()  # or a search of all that was imported would stall a step
        if join_run():
            heartbeat.beat_while(lambda: not self._is_busy)

    def start(self, config: EmbodiedConfig, number: int, device: Device) -> Spaces:
        self._config, self._number, keys = config, number, config.env
        self._held_out: Simulators | None = None
        self._has_begun = False
        self._version: int | None = None
        with self._busy():
            count = keys.count // keys.workers
            self._simulators = open_simulators(keys, count, config.policy.chunk)
        torch.manual_seed(derive_seed(config.run.seed, "policy"))
        self.controller = Controller(describe(config, self._simulators.spaces), device.torch_device)
        return self._simulators.spaces

    def restore(self, position: Position) -> bool:
        """Leads the environments back to where they were, and says whether it could."""
        simulators = self._simulators
        if not isinstance(simulators, Separate) or len(position) != simulators.count:
            return False
        with self._busy():
            self._has_begun = all(self._replay(simulators, *own) for own in enumerate(position))
        return self._has_begun

    def collect(self, weights: Weights | None, seed: int, at_random: bool) -> Collected:
        """Goes on for `env.decisions_per_step`, and begins a new episode wherever one ends."""
        simulators, rows, ended = self._simulators, _Rows(), []
        everyone = list(range(simulators.count))
        decide = self._at_random if at_random else self._sample
        with self._acting(weights, seed):
            if not self._has_begun:
                simulators.begin({n: episode_seed(seed, "first", n) for n in everyone})
                self._has_begun = True
            for turn in range(self._config.env.decisions_per_step):
                if finals := self._step(simulators, decide, everyone, rows).finals:
                    ended += [simulators.tallies[n] for n in finals]
                    simulators.go_on({n: episode_seed(seed, turn, n) for n in finals})
        return Collected(
            rows.transitions(simulators.seen, self._version or 0), ended, self._position()
        )

    def play(
        self,
        weights: Weights | None,
        seed: int,
        episodes: list[int],
        purpose: Literal["train", "demonstrate", "evaluate", "film"],
    ) -> Collected:
        """Plays one whole episode from each of these seeds. To `film` is to evaluate, too.

        With no `weights`, it keeps those that it has.
        """
        is_held_out, result, parts = purpose in ("evaluate", "film"), Collected(), []
        decide = {"train": self._sample, "demonstrate": self._by_expert}.get(purpose, self._act)
        with self._acting(weights, seed), self._simulators_for(purpose) as simulators:
            for first in range(0, len(episodes), simulators.count):
                seeds = dict(enumerate(episodes[first : first + simulators.count]))
                rows = None if is_held_out else _Rows()
                video = Video() if purpose == "film" and not (first or self._number) else None
                self._play_out(simulators, seeds, decide, rows, video)
                result.episodes += simulators.tallies[: len(seeds)]
                result.video = video.encoded() if video else result.video
                parts += [rows.transitions(simulators.seen, self._version or 0)] if rows else []
        result.transitions = Transitions.join(parts) if parts else None
        return result

    def close(self) -> None:
        with self._busy(), as_simulator_error():
            for simulators in filter(None, (self._simulators, self._held_out)):
                simulators.close()

    def _play_out(
        self,
        simulators: Simulators,
        seeds: dict[int, int],
        decide: Callable[[Arrays], _Decision],
        rows: "_Rows | None",
        video: Video | None,
    ) -> None:
        simulators.begin(seeds)
        going = list(seeds)
        while going:
            if video and going[0] == 0 and isinstance(simulators, Separate):
                video.add(simulators.frame)
            finals = self._step(simulators, decide, going, rows).finals
            if simulators.tallies[going[0]].length > _LONGEST_EPISODE:
                raise UserError(
                    f"an episode has not ended in {_LONGEST_EPISODE:,} steps; "
                    "set env.max_episode_steps"
                )
            going = [n for n in going if n not in finals]

    @contextmanager
    def _simulators_for(self, purpose: str) -> Iterator[Simulators]:
        """Evaluations have their own, so as not to disturb the episodes under way."""
        config, own = self._config, self._simulators
        if purpose in ("evaluate", "film") and (self._has_begun or config.env.video):
            if not self._held_out:
                count = (
                    own.count if config.env.batched else min(own.count, config.env.eval_episodes)
                )
                renders = config.env.video and not self._number
                self._held_out = open_simulators(
                    config.env, count, config.policy.chunk, renders=renders
                )
            yield self._held_out
            return
        self._has_begun = False
        if purpose != "demonstrate":
            yield own
            return
        assert isinstance(own, Separate)
        own.expert = user_function(config.demonstrations.path or "", "demonstrations.path")
        try:
            yield own
        finally:
            own.expert = None

    def _step(
        self,
        simulators: Simulators,
        decide: Callable[[Arrays], _Decision],
        active: list[int],
        rows: "_Rows | None",
    ) -> Outcome:
        heartbeat.beat()
        seen = {key: value.copy() for key, value in simulators.seen.items()}
        decision = decide(seen)
        if not np.isfinite(decision.actions).all():
            raise UserError("the policy chose an action that is not finite; lower trainer.lr")
        outcome = simulators.step(decision.actions.astype(np.float32), active)
        if rows:
            rows.add(seen, decision, outcome)
        return outcome

    def _sample(self, seen: Arrays) -> _Decision:
        sample = self.controller.policy.sample(self.controller.inputs(seen))
        decision = _Decision(*(own.cpu().numpy() for own in sample))
        shape = self._shape(seen)
        if (found := (decision.actions.shape, decision.logprobs.shape)) != (shape, shape[:2]):
            raise UserError(
                f"policy.path: sample() must give actions of shape {shape} and log-probs of shape "
                f"{shape[:2]}, not {found[0]} and {found[1]}"
            )
        return decision

    def _act(self, seen: Arrays) -> _Decision:
        actions = self.controller.policy.act(self.controller.inputs(seen)).cpu().numpy()
        if actions.shape != (shape := self._shape(seen)):
            raise UserError(f"policy.path: act() must give the shape {shape}, not {actions.shape}")
        return _unscored(actions)

    def _at_random(self, seen: Arrays) -> _Decision:
        return _unscored((2 * torch.rand(self._shape(seen)) - 1).numpy())

    def _by_expert(self, seen: Arrays) -> _Decision:
        """The simulators fill it in, one action at a time."""
        count, _, size = self._shape(seen)
        return _unscored(np.zeros((count, 1, size), np.float32))

    def _shape(self, seen: Arrays) -> tuple[int, int, int]:
        count = len(next(iter(seen.values())))
        return count, self._config.policy.chunk, self._simulators.spaces.action_size

    @contextmanager
    def _acting(self, weights: Weights | None, seed: int) -> Iterator[None]:
        with torch.no_grad():
            if weights and weights.version != self._version:
                self.controller.load_weights(
                    {k: torch.tensor(v) for k, v in weights.arrays.items()}
                )
                self._version = weights.version
            torch.manual_seed(seed)
        with torch.inference_mode(), self._busy():
            yield

    @contextmanager
    def _busy(self) -> Iterator[None]:
        self._is_busy = True
        try:
            yield
        finally:
            self._is_busy = False

    def _position(self) -> Position:
        """A robot must never repeat old actions, so it has none."""
        simulators = self._simulators
        if not isinstance(simulators, Separate) or self._config.env.realtime:
            return []
        return [
            {
                "seed": tally.seed,
                "actions": None if log is None else base64.b64encode(log).decode(),
                "digest": _digest(simulators.seen, n),
            }
            for n, (tally, log) in enumerate(zip(simulators.tallies, simulators.logs, strict=True))
        ]

    def _replay(self, simulators: Separate, n: int, saved: dict[str, Any]) -> bool:
        heartbeat.beat()
        if saved["actions"] is None:
            return False
        is_on = simulators.replay(n, saved["seed"], base64.b64decode(saved["actions"]))
        return is_on and _digest(simulators.seen, n) == saved["digest"]


def _unscored(actions: Array) -> _Decision:
    return _Decision(actions, np.zeros(actions.shape[:2], np.float32), actions)


def _digest(seen: Arrays, n: int) -> str:
    """Of the state if there is one, as a renderer need not repeat itself to the bit."""
    parts = [seen[STATE]] if STATE in seen else seen.values()
    return hashlib.blake2b(b"".join(own[n].tobytes() for own in parts), digest_size=8).hexdigest()


class _Rows:
    """Decisions in the order of time, on their way to becoming `Transitions`."""

    def __init__(self) -> None:
        self._turns: list[tuple[Arrays, _Decision, Outcome]] = []

    def add(self, seen: Arrays, decision: _Decision, outcome: Outcome) -> None:
        self._turns.append((seen, decision, outcome))

    def transitions(self, now: Arrays, version: int) -> Transitions:
        seen, decisions, outcomes = zip(*self._turns, strict=True)
        is_row = np.stack([own.executed[:, 0] for own in outcomes], 1)  # [environments, turns]
        finals = {(n, t): own for t, o in enumerate(outcomes) for n, own in o.finals.items()}
        for n in np.flatnonzero(is_row[:, -1]).tolist():
            finals.setdefault((n, len(seen) - 1), {key: own[n] for key, own in now.items()})
        places, is_last = sorted(finals), np.zeros_like(is_row)
        for place in places:
            is_last[place] = True

        def column(turns: Any, name: str) -> Array:
            return np.stack([getattr(own, name) for own in turns], 1)[is_row]

        return Transitions(
            observations={key: np.stack([own[key] for own in seen], 1)[is_row] for key in now},
            actions=column(outcomes, "actions"),
            draws=column(decisions, "draws"),
            logprobs=column(decisions, "logprobs"),
            rewards=column(outcomes, "rewards"),
            executed=column(outcomes, "executed"),
            terminated=column(outcomes, "terminated"),
            intervened=column(outcomes, "intervened"),
            version=np.full(is_row.sum(), version),
            is_last=is_last[is_row],
            finals={
                key: np.array([finals[p][key] for p in places], own.dtype).reshape(
                    -1, *own.shape[1:]
                )
                for key, own in now.items()
            },
        )
