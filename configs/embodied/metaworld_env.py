"""Meta-World's tasks and scripted experts. It needs: pip install metaworld==3.0.0"""

import warnings
from typing import Any

import gymnasium as gym
import numpy as np
from metaworld.env_dict import ALL_V3_ENVIRONMENTS_GOAL_OBSERVABLE
from metaworld.policies import ENV_POLICY_MAP

warnings.filterwarnings("ignore", r"Constant\(s\) may be too high")  # the experts' own


class MetaWorld(gym.Env):
    """With `pixels`, the policy sees a frame of that size, the hand and the goal, but no object."""

    metadata = {"render_modes": ["rgb_array"]}

    def __init__(
        self,
        task: str = "reach-v3",
        pixels: int = 0,
        instruction: str = "",
        render_mode: str | None = None,
    ) -> None:
        self.env = env = ALL_V3_ENVIRONMENTS_GOAL_OBSERVABLE[f"{task}-goal-observable"]()
        env._freeze_rand_vec, env.seeded_rand_vec = False, True  # a new goal for each seed
        self.script, self.render_mode = ENV_POLICY_MAP[task](), render_mode
        self._pixels, self._instruction, self._renderer = pixels, instruction, None
        self.action_space = env.action_space
        spaces = {"state": gym.spaces.Box(-np.inf, np.inf, (7 if pixels else 39,))}
        if pixels:
            spaces["camera"] = gym.spaces.Box(0, 255, (pixels, pixels, 3), np.uint8)
        if instruction:
            spaces["task"] = gym.spaces.Text(len(instruction), charset=instruction)
        self.observation_space = gym.spaces.Dict(spaces)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        if seed is not None:
            self.env.seed(seed)  # its own `reset` ignores a seed
        self.state, info = self.env.reset()
        return self._observation(), info

    def step(self, action: np.ndarray) -> tuple:
        self.state, *rest = self.env.step(action)
        return self._observation(), *rest

    def render(self) -> np.ndarray:
        import mujoco

        if not self._renderer:
            # Shadows, reflections and multisampling would take most of the time on a CPU.
            model, side = self.env.model, self._pixels or 128
            model.light_castshadow[:], model.mat_reflectance[:] = 0, 0
            model.vis.quality.offsamples = 0
            self._renderer = mujoco.Renderer(model, side, side)
        self._renderer.update_scene(self.env.data, "corner2")
        return self._renderer.render()[::-1, ::-1]  # that camera is upside down

    def close(self) -> None:
        if self._renderer:
            self._renderer.close()

    def _observation(self) -> dict[str, Any]:
        if not self._pixels:
            return {"state": self.state, "task": self._instruction}
        own = np.concatenate([self.state[:4], self.state[-3:]])
        return {"state": own, "camera": self.render(), "task": self._instruction}


def expert(observation: Any, env: gym.Env) -> np.ndarray:
    """It reads the whole state, whatever the policy sees."""
    return env.unwrapped.script.get_action(env.unwrapped.state.copy())
