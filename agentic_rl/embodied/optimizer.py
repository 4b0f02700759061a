"""Adam over one flat buffer, whose gradient the data-parallel ranks add up."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn

from agentic_rl.runtime.heartbeat import beat

_BETAS, _EPS = (0.9, 0.999), 1e-8


@dataclass(frozen=True)
class Ranks:
    """Each rank has all the data, and computes its share of every minibatch."""

    rank: int = 0
    count: int = 1
    micro_batch_size: int = 4096

    def micro_batches(self, rows: Tensor) -> Iterator[Tensor]:
        span = self.count * self.micro_batch_size
        for first in range(self.rank, len(rows), span):
            beat()
            yield rows[first : first + span : self.count]

    def add_up(self, tensor: Tensor) -> Tensor:
        if self.count > 1:
            dist.all_reduce(tensor)
        return tensor


def flattened(parameters: Sequence[nn.Parameter]) -> Tensor:
    """Returns a buffer of which the parameters have become views."""
    flat = torch.cat([own.detach().flatten() for own in parameters])
    for own, part in zip(parameters, flat.split([p.numel() for p in parameters]), strict=True):
        own.data = part.view_as(own)
    return flat


class Adam:
    """Adam for an action policy.

    With small networks, torch's own spends more time on its lists than on arithmetic.
    """

    def __init__(
        self, parameters: Iterable[nn.Parameter], ranks: Ranks, max_norm: float | None
    ) -> None:
        self.parameters = list(parameters)
        self.flat, self._ranks, self._max_norm = flattened(self.parameters), ranks, max_norm
        self._grad, self._mean, self._square = (torch.zeros_like(self.flat) for _ in range(3))
        parts = self._grad.split([own.numel() for own in self.parameters])
        for own, part in zip(self.parameters, parts, strict=True):
            own.grad = part.view_as(own)
        self._steps, self._norms = 0, list[float]()

    def step(self, lr: float) -> None:
        """Applies the gradient, unless it is not finite, and clears it."""
        grad = self._ranks.add_up(self._grad)
        self._norms.append(norm := float(torch.linalg.vector_norm(grad)))
        if math.isfinite(norm):
            if self._max_norm and norm > self._max_norm:
                grad.mul_(self._max_norm / norm)
            self._steps += 1
            first, second = (1 - beta**self._steps for beta in _BETAS)
            self._mean.lerp_(grad, 1 - _BETAS[0])
            self._square.lerp_(grad.square_(), 1 - _BETAS[1])
            scale = torch.sqrt(self._square, out=grad).add_(_EPS * math.sqrt(second))
            self.flat.addcdiv_(self._mean, scale, value=-lr * math.sqrt(second) / first)
        grad.zero_()

    def metrics(self, name: str) -> dict[str, float]:
        """Of the steps since the last call."""
        norms, self._norms = self._norms, []
        finite = list(filter(math.isfinite, norms))
        mean = {f"{name}/grad_norm": sum(finite) / len(finite)} if finite else {}
        return mean | {f"{name}/skipped_updates": len(norms) - len(finite)}

    def reset(self) -> None:
        self._steps = 0
        self._mean.zero_()
        self._square.zero_()

    def state(self) -> dict[str, Tensor]:
        return {"mean": self._mean, "square": self._square, "steps": torch.tensor(self._steps)}

    def load(self, state: dict[str, Tensor]) -> None:
        self._mean.copy_(state["mean"])
        self._square.copy_(state["square"])
        self._steps = int(state["steps"])
