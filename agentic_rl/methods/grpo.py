"""Methods that measure each episode against the others on the same task."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from agentic_rl.algorithms.advantages import CustomAdvantage, centred, leave_one_out, standardised
from agentic_rl.core.loop import Metrics
from agentic_rl.core.model import Roles
from agentic_rl.methods.base import Experience, GradientMethod
from agentic_rl.runtime.load_object import load_function


@dataclass
class Grpo(GradientMethod):
    """GRPO (arXiv 2402.03300). Its relatives differ in their defaults."""

    needs_groups = is_groupwise = True
    used_keys = ("algorithm.advantage", "algorithm.divide_by_std")

    advantage: Callable[[list[float]], Sequence[float]] = field(init=False)

    def __post_init__(self) -> None:
        self.advantage = standardised if self.config.algorithm.divide_by_std else centred
        if path := self.config.algorithm.advantage:
            self.advantage = CustomAdvantage(load_function(path, "algorithm.advantage"))

    async def estimate(self, experience: Experience, roles: Roles) -> tuple[Tensor, Metrics]:
        return experience.on_tokens(experience.by_group(self.advantage)), {}


class DrGrpo(Grpo):
    default_keys = {"divide_by_std": False, "aggregation": "seq-mean-token-sum-norm"}


class Gspo(Grpo):
    default_keys = {
        "loss": "gspo",
        "aggregation": "seq-mean-token-mean",
        "clip_low": 3e-4,
        "clip_high": 4e-4,
    }


class Cispo(Grpo):
    default_keys = {"loss": "cispo", "clip_low": 1.0, "clip_high": 3.0}


class Dapo(Grpo):
    default_keys = {"clip_high": 0.28, "max_draws": 3, "overlong_share": 0.2}


class Rloo(GradientMethod):
    """Each reward less the mean of the others (arXiv 2402.14740)."""

    needs_groups = is_groupwise = True

    async def estimate(self, experience: Experience, roles: Roles) -> tuple[Tensor, Metrics]:
        return experience.on_tokens(experience.by_group(leave_one_out)), {}
