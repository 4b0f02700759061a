"""Small environments, experts and policies, as a user's file would have them."""

import os
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv

from agentic_rl.embodied import ActionPolicy, Sample, Scores


class Counter(gym.Env):
    """It observes its step's number, which is also the reward, and ends at step `length`."""

    observation_space = spaces.Box(0, 99, (1,))
    action_space = spaces.Box(-2, 4, (1,))

    def __init__(self, length=3, terminates=False):
        self.length, self.terminates = length, terminates

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        assert self.t < self.length
        assert self.action_space.contains(action)
        self.t += 1
        end = self.t == self.length
        ends = (end and self.terminates, end and not self.terminates)
        return np.full(1, self.t, np.float32), float(self.t), *ends, {"success": self.t == 2}


def counters(num_envs, mode, **options):
    return SyncVectorEnv([lambda: Counter(**options)] * num_envs, autoreset_mode=mode)


class TensorCounters(SyncVectorEnv):
    """As ManiSkill: it gives tensors, and the whole batch from before a reset under `key`."""

    def __init__(self, num_envs, key="final_observation"):
        envs = [lambda n=n: Counter(length=2 + n) for n in range(num_envs)]
        super().__init__(envs, autoreset_mode="SameStep")
        self.key = key

    def step(self, actions):
        *results, info = super().step(actions)
        if "final_obs" in info:
            pairs = zip(results[0], info.pop("final_obs"), strict=True)
            info[self.key] = torch.tensor([[*(now if end is None else end)] for now, end in pairs])
        return *map(torch.tensor, results), info


class Point(gym.Env):
    """A point that must go to the origin. `fault` strikes once for each file in `faults`."""

    metadata = {"render_modes": ["rgb_array"]}
    action_space = spaces.Box(-1, 1, (2,))

    def __init__(self, sees=(), fault=None, faults=None, helped=False, render_mode=None):
        self.sees, self.fault, self.faults, self.helped = sees, fault, faults, helped
        self.render_mode = render_mode
        parts = {
            "position": spaces.Box(-9, 9, (2,)),
            "camera": spaces.Box(0, 255, (16, 16, 3), np.uint8),
            "words": spaces.Text(12, charset="abcdefghijklmnopqrstuvwxyz "),
        }
        self.observation_space = spaces.Dict({k: parts[k] for k in ("position", *sees)})

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.at = 0, self.np_random.uniform(-1, 1, 2)
        self.at += np.random.default_rng().uniform(0, 0.1) * (self.fault == "unseeded")
        self.words = ["go home", "go back home"][self.np_random.integers(2)]
        return self._observation(), {}

    def step(self, action):
        info = {}
        if self.helped and self.t % 2:
            action = info["intervene_action"] = expert(None, self)
        self.t, self.at = self.t + 1, self.at + 0.2 * action
        distance = float(np.linalg.norm(self.at))
        reward = -distance + self._strike()
        return self._observation(), reward, False, self.t == 10, info | {"success": distance < 0.1}

    def render(self):
        frame = np.zeros((16, 16, 3), np.uint8)
        frame[(*(4 * self.at + 8).clip(0, 15).astype(int),)] = 255
        return frame

    def _observation(self):
        parts = {
            "position": self.at.astype(np.float32),
            "camera": self.render(),
            "words": self.words,
        }
        return {key: parts[key] for key in self.observation_space}

    def _strike(self):
        if not self.faults or self.t != 5 or not (left := sorted(Path(self.faults).iterdir())):
            return 0.0
        left[0].unlink()
        fault = self.fault or left[0].name
        if fault == "raise":
            raise RuntimeError("the physics blew up")
        if fault == "exit":
            os._exit(1)
        time.sleep(600 * (fault == "hang"))
        return float("nan")


def expert(observation, env):
    return (-5 * env.at).clip(-1, 1).astype(np.float32)


def misshapen():
    env = Counter()
    env.observation_space = spaces.Box(0, 99, (2,))
    return env


class Linear(ActionPolicy):
    def __init__(self, spaces, chunk, std=0.5, error=0.0):
        super().__init__(spaces, chunk)
        self.mean = torch.nn.Linear(spaces.state_size, spaces.action_size)
        self.std, self.error = std, error

    def act(self, observations):
        return self.mean(observations["state"])[:, None]

    def sample(self, observations):
        actions = torch.distributions.Normal(self.act(observations), self.std).sample()
        return Sample(actions, self.score(observations, actions).logprobs + self.error, actions)

    def score(self, observations, draws):
        normal = torch.distributions.Normal(self.act(observations), self.std)
        return Scores(normal.log_prob(draws).sum(-1), normal.entropy().sum(-1))
