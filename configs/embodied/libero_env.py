"""One of LIBERO's tasks. It was written from LIBERO's source, and has NEVER RUN with it.

It needs: pip install hf-libero, which downloads its meshes when they are first used.
"""

from typing import Any

import gymnasium as gym
import numpy as np
from libero.libero.benchmark import get_benchmark_dict
from libero.libero.envs import OffScreenRenderEnv

_CAMERAS = {"camera": "agentview_image", "wrist": "robot0_eye_in_hand_image"}
_STATE = ("robot0_eef_pos", "robot0_eef_quat", "robot0_gripper_qpos")
_SETTLING_STEPS = 5  # for the objects to come to rest, as in LIBERO's own evaluation


class Libero(gym.Env):
    """Each seed places the objects anew. LIBERO's few fixed first states are not used, as
    training would then see all those of the evaluation."""

    metadata = {"render_modes": ["rgb_array"]}

    def __init__(
        self,
        suite: str = "libero_spatial",
        task: int = 0,
        pixels: int = 256,
        render_mode: str | None = None,
    ) -> None:
        if suite not in (suites := get_benchmark_dict()):
            raise ValueError(f"suite is {suite}, but must be one of {', '.join(suites)}")
        tasks = suites[suite]()
        if task not in range(count := tasks.get_num_tasks()):
            raise ValueError(f"task is {task}, but {suite} has the tasks 0 to {count - 1}")
        self.env = OffScreenRenderEnv(
            bddl_file_name=tasks.get_task_bddl_file_path(task),
            camera_heights=pixels,
            camera_widths=pixels,
            ignore_done=True,  # env.max_episode_steps is the only time limit
        )
        self._instruction, self.render_mode = tasks.get_task(task).language, render_mode
        self.action_space = gym.spaces.Box(-1, 1, (7,))  # the hand's move and turn, and its grip
        self.observation_space = gym.spaces.Dict(
            state=gym.spaces.Box(-np.inf, np.inf, (9,)),
            task=gym.spaces.Text(len(self._instruction), charset=self._instruction),
            **{name: gym.spaces.Box(0, 255, (pixels, pixels, 3), np.uint8) for name in _CAMERAS},
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        self._use_own_context()
        if seed is not None:
            self.env.seed(seed)
        self.env.reset()
        for _ in range(_SETTLING_STEPS):
            observation, *_ = self.step(np.zeros(7))
        return observation, {}

    def step(self, action: np.ndarray) -> tuple:
        self._use_own_context()
        raw, reward, has_succeeded, _ = self.env.step(action)
        self._seen = {name: raw[key][::-1].copy() for name, key in _CAMERAS.items()}  # upright
        self._seen["state"] = np.concatenate([raw[key] for key in _STATE], dtype=np.float32)
        observation = self._seen | {"task": self._instruction}
        return observation, reward, bool(has_succeeded), False, {"success": has_succeeded}

    def render(self) -> np.ndarray:
        return self._seen["camera"]

    def close(self) -> None:
        self._use_own_context()
        self.env.close()

    def _use_own_context(self) -> None:
        """robosuite 1.4 draws in the process's newest OpenGL context, which may be another's."""
        self.env.sim._render_context_offscreen.gl_ctx.make_current()
