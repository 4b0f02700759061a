"""MLP and CNN policies: categorical, Gaussian, and for SAC a squashed Gaussian."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional

from agentic_rl.embodied.policies.base import ActionPolicy, Observations, Sample, Scores
from agentic_rl.embodied.policies.networks import Encoder, Mlp, Value
from agentic_rl.embodied.spaces import Spaces

HALF_LOG_2PI = math.log(2 * math.pi) / 2
_LOG_STD_BOUNDS = (-20.0, 2.0)


def normal_logprob(noise: Tensor, log_std: Tensor) -> Tensor:
    """Of a draw that is `noise` standard deviations from its mean, summed over the last axis."""
    return -(log_std.addcmul(noise, noise, value=0.5) + HALF_LOG_2PI).sum(-1)


def categorical_scores(logits: Tensor, choices: Tensor) -> Scores:
    """`logits` is [..., choices], and `choices` [..., 1]."""
    logprobs = logits.log_softmax(-1)
    return Scores(logprobs.gather(-1, choices).squeeze(-1), -(logprobs.exp() * logprobs).sum(-1))


def draw_choices(logits: Tensor) -> Tensor:
    """Returns [..., 1], by Gumbel-max."""
    return (logits - torch.empty_like(logits).exponential_().log()).argmax(-1, keepdim=True)


class _WithValue(ActionPolicy):
    def __init__(self, spaces: Spaces, chunk: int, hidden: Sequence[int], outputs: int) -> None:
        super().__init__(spaces, chunk)
        self.encoder = Encoder(spaces)
        self.head = Mlp([self.encoder.size, *hidden, chunk * outputs], torch.tanh, gain=0.01)
        self.critic = Value(spaces, hidden)

    def forward(self, observations: Observations) -> Tensor:
        return self.head(self.encoder(observations)).unflatten(-1, (self.chunk, -1))

    def value(self, observations: Observations) -> Tensor:
        return self.critic(observations)


class Categorical(_WithValue):
    def __init__(self, spaces: Spaces, chunk: int, hidden: Sequence[int]) -> None:
        super().__init__(spaces, chunk, hidden, spaces.choices)

    def act(self, observations: Observations) -> Tensor:
        return self(observations).argmax(-1, keepdim=True)

    def sample(self, observations: Observations) -> Sample:
        choices = draw_choices(logprobs := self(observations).log_softmax(-1))
        return Sample(choices, logprobs.gather(-1, choices).squeeze(-1), choices)

    def score(self, observations: Observations, draws: Tensor) -> Scores:
        return categorical_scores(self(observations), draws)

    def imitation_loss(self, observations: Observations, actions: Tensor) -> Tensor:
        return -self.score(observations, actions.long()).logprobs


class Gaussian(_WithValue):
    """A draw is scored as it is, and clipped only on its way to the environment."""

    def __init__(self, spaces: Spaces, chunk: int, hidden: Sequence[int], log_std: float) -> None:
        super().__init__(spaces, chunk, hidden, spaces.action_size)
        self.log_std = nn.Parameter(torch.full((spaces.action_size,), log_std))

    def act(self, observations: Observations) -> Tensor:
        return self(observations)

    def sample(self, observations: Observations) -> Sample:
        noise, log_std = torch.randn_like(mean := self(observations)), self.log_std
        actions = mean.addcmul(noise, log_std.exp())
        return Sample(actions, normal_logprob(noise, log_std), actions)

    def score(self, observations: Observations, draws: Tensor) -> Scores:
        log_std = self.log_std
        logprobs = normal_logprob((draws - self(observations)) / log_std.exp(), log_std)
        return Scores(logprobs, (log_std + (0.5 + HALF_LOG_2PI)).sum().expand_as(logprobs))

    def imitation_loss(self, observations: Observations, actions: Tensor) -> Tensor:
        """Only the mean is fitted, or no noise would be left to explore with."""
        return (self(observations) - actions).square().mean(-1)


class Squashed(ActionPolicy):
    def __init__(self, spaces: Spaces, chunk: int, hidden: Sequence[int]) -> None:
        super().__init__(spaces, chunk)
        self.encoder = Encoder(spaces)
        self.head = Mlp([self.encoder.size, *hidden, 2 * chunk * spaces.action_size], torch.relu_)

    def forward(self, observations: Observations) -> tuple[Tensor, Tensor]:
        outputs = self.head(self.encoder(observations)).unflatten(-1, (2, self.chunk, -1))
        mean, log_std = outputs.unbind(1)
        return mean, log_std.clamp(*_LOG_STD_BOUNDS)

    def act(self, observations: Observations) -> Tensor:
        return self(observations)[0].tanh()

    def sample(self, observations: Observations) -> Sample:
        mean, log_std = self(observations)
        draws = mean.addcmul(noise := torch.randn_like(mean), log_std.exp())
        # log(1 - tanh(x)^2), in a form that is finite where tanh rounds to 1
        log_slope = 2 * (math.log(2) - draws - functional.softplus(-2 * draws))
        return Sample(draws.tanh(), normal_logprob(noise, log_std + log_slope), draws)

    def imitation_loss(self, observations: Observations, actions: Tensor) -> Tensor:
        return (self.act(observations) - actions).square().mean(-1)
