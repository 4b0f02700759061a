"""How many rollout workers a run has, and on which nodes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from agentic_rl.samplers.config import RolloutConfig

_USUAL_EPISODES: int = RolloutConfig.model_fields["max_episodes_per_worker"].default


@dataclass(frozen=True)
class WorkerPlan:
    count: int
    is_automatic: bool = False  # then the nodes have a say
    steps_at_once: int = 1

    @classmethod
    def of(cls, keys: RolloutConfig, step: int, evaluation: int, staleness: int) -> "WorkerPlan":
        """`step` and `evaluation` count episodes. Steps that began early go on during either."""
        if keys.workers != "auto":
            return cls(keys.workers, steps_at_once=1 + staleness)
        # Whoever lowers the limit has something to protect, and more workers would multiply it.
        if keys.max_episodes_per_worker < _USUAL_EPISODES:
            return cls(1)
        under_way = staleness * step + max(step, evaluation, 1)
        return cls(math.ceil(under_way / keys.max_episodes_per_worker), True, 1 + staleness)

    def spread(self, cores: Sequence[int], *, on_every_node: bool = False) -> list[int]:
        """Returns the node of each worker, as an index into the cores that the nodes can spare."""
        count, placed = self.count, [0] * len(cores)
        if self.is_automatic:
            count = min(max(count, len(cores) * on_every_node), sum(cores))
        nodes = []
        for _ in range(count):
            nodes.append(node := min(range(len(cores)), key=lambda n: placed[n] / cores[n]))
            placed[node] += 1
        return nodes
