"""A method and a loss of one's own. configs/methods/own.yaml names them."""

from dataclasses import dataclass

from torch import Tensor

from agentic_rl import Experience, GradientMethod


@dataclass(kw_only=True)
class BestOfGroup(GradientMethod):
    """Imitate the episodes that beat their group's mean by a margin."""

    margin: float = 0.0

    async def estimate(self, experience: Experience, roles: object) -> tuple[Tensor, dict]:
        chosen = experience.by_group(lambda rs: [r > sum(rs) / len(rs) + self.margin for r in rs])
        return experience.on_tokens(chosen), {"own/chosen": float(chosen.mean())}


def dft(outputs, columns) -> Tensor:  # noqa: ANN001
    """Cross-entropy, weighted by each token's probability (arXiv 2508.05629)."""
    return -columns.advantages * outputs.logprobs.detach().exp() * outputs.logprobs
