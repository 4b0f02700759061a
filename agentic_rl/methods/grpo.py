"""Methods that measure each episode against the others on the same task."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from agentic_rl.algorithms.advantages import standardised
from agentic_rl.core.loop import Metrics
from agentic_rl.core.model import Roles
from agentic_rl.methods.base import Experience, GradientMethod


@dataclass(kw_only=True)
class Grpo(GradientMethod):
    """GRPO (arXiv 2402.03300), and with another `advantage` or loss all its relatives."""

    advantage: Callable[[list[float]], Sequence[float]] = standardised

    async def estimate(self, experience: Experience, roles: Roles) -> tuple[Tensor, Metrics]:
        return experience.on_tokens(experience.by_group(self.advantage)), {}
