"""What training asks of a policy."""

from abc import ABC, abstractmethod
from typing import ClassVar, NamedTuple

from torch import Tensor, nn

from agentic_rl.embodied.spaces import Spaces
from agentic_rl.errors import UserError

Observations = dict[str, Tensor]  # [batch, ...], with the keys that `Spaces` names


class Sample(NamedTuple):
    actions: Tensor  # [batch, chunk, action size]: from -1 to 1, or the number of a choice
    logprobs: Tensor  # [batch, chunk]
    draws: Tensor  # [batch, ...]: whatever `score` needs to find those log-probs again


class Scores(NamedTuple):
    logprobs: Tensor  # [batch, chunk]
    entropy: Tensor  # [batch, chunk]


class ActionPolicy(nn.Module, ABC):
    """A network that maps observations to actions.

    It is always in `eval` mode. Parameters under `self.critic` have their own learning rate.
    """

    # Whether it loads its frozen parameters itself, so that they are neither sent nor saved.
    is_pretrained: ClassVar[bool] = False

    def __init__(self, spaces: Spaces, chunk: int) -> None:
        super().__init__()
        self.spaces, self.chunk = spaces, chunk

    @abstractmethod
    def act(self, observations: Observations) -> Tensor:
        """Returns the deterministic actions, as [batch, chunk, action size]."""

    @abstractmethod
    def sample(self, observations: Observations) -> Sample:
        """It draws from torch's own generator. For SAC, gradients must pass through the result."""

    def score(self, observations: Observations, draws: Tensor) -> Scores:
        raise self._lacks("score", "ppo and grpo need")

    def value(self, observations: Observations) -> Tensor:
        """Returns [batch]."""
        raise self._lacks("value", "ppo needs")

    def imitation_loss(self, observations: Observations, actions: Tensor) -> Tensor:
        """Returns [batch, chunk]."""
        raise self._lacks("imitation_loss", "cloning needs")

    def _lacks(self, method: str, who: str) -> UserError:
        return UserError(f"policy.path: {type(self).__name__} has no {method}(), which {who}")
