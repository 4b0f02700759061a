"""A flow-matching action expert, with the log-probs of Flow-SDE and Flow-Noise (arXiv 2510.25889).

A chunk starts as noise at time 1, and follows the predicted velocity to time 0.
"""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from agentic_rl.embodied.config import PolicyConfig
from agentic_rl.embodied.policies.base import ActionPolicy, Observations, Sample, Scores
from agentic_rl.embodied.policies.networks import Encoder, Mlp, Value
from agentic_rl.embodied.policies.plain import HALF_LOG_2PI, normal_logprob
from agentic_rl.embodied.spaces import Spaces

_FREQUENCIES = 4  # with which the time is embedded
_LEAST_STD, _MOST_STD = 0.08, 0.16  # of Flow-Noise's steps


class Expert(nn.Module):
    """`features` is [batch, size], `x` [batch, chunk, action size], and a time [batch, 1, 1]."""

    def __init__(self, features: int, action_size: int, keys: PolicyConfig) -> None:
        super().__init__()
        self._keys, self._shape = keys, (keys.chunk, action_size)
        size = keys.chunk * action_size
        inputs = features + size + 2 * _FREQUENCIES
        self.velocity = Mlp([inputs, *keys.hidden, size], functional.silu)
        if keys.flow_method == "noise":
            self.noise = Mlp([inputs, 128, 64, size], torch.tanh, gain=0.01)

    def act(self, features: Tensor) -> Tensor:
        """Euler's steps, from the noise's mean."""
        x = features.new_zeros(len(features), *self._shape)
        for time in self._times(features):
            x = self._euler(self._inputs(features, x, time), x)
        return x

    def sample(self, features: Tensor) -> Sample:
        x = torch.randn(len(features), *self._shape, device=features.device)
        return (self._sample_sde if self._keys.flow_method == "sde" else self._sample_noise)(
            features, x
        )

    def score(self, features: Tensor, draws: Tensor) -> Scores:
        if self._keys.flow_method == "sde":
            before, after, time = draws.unbind(1)
            return _scores(after, *self.sde_step(features, before, time[:, :1, :1]))
        steps = [
            _scores(draws[:, k + 1], *self.noise_step(features, draws[:, k], time))
            for k, time in enumerate(self._times(features))
        ]
        start = _scores(draws[:, 0], *[torch.zeros_like(draws[:, 0])] * 2)
        return Scores(*(torch.stack(terms).mean(0) for terms in zip(start, *steps, strict=True)))

    def imitation_loss(self, features: Tensor, actions: Tensor) -> Tensor:
        noise, time = torch.randn_like(actions), torch.rand_like(actions[:, :1, :1])
        inputs = self._inputs(features, actions.lerp(noise, time), time)
        return (self.velocity(inputs).view_as(actions) - (noise - actions)).square().mean(-1)

    def sde_step(self, features: Tensor, x: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the mean and log-std of a step of the SDE that has the flow's marginals."""
        delta = 1 / self._keys.flow_steps
        velocity = self.velocity(self._inputs(features, x, time)).view_as(x)
        variance = self._keys.flow_noise**2 * time / (1 - time).clamp(min=delta)
        drift = velocity + variance * (x + (1 - time) * velocity) / (2 * time)
        return x - delta * drift, ((variance * delta).log() / 2).expand_as(x)

    def noise_step(self, features: Tensor, x: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the mean of Euler's step, and a learned log-std."""
        inputs = self._inputs(features, x, time)
        share = (self.noise(inputs).view_as(x).tanh() + 1) / 2
        return self._euler(inputs, x), math.log(_LEAST_STD) + math.log(
            _MOST_STD / _LEAST_STD
        ) * share

    def _sample_sde(self, features: Tensor, x: Tensor) -> Sample:
        """One step of each chunk is noisy. Its two ends and its time are the draws."""
        chosen = torch.randint(self._keys.flow_steps, (len(x),), device=x.device)
        draws, logprobs = x.new_empty(len(x), 3, *self._shape), x.new_empty(x.shape[:2])
        for k, time in enumerate(self._times(features)):
            rows, after = chosen == k, self._euler(self._inputs(features, x, time), x)
            mean, log_std = self.sde_step(features[rows], x[rows], time[rows])
            after[rows] = mean + (noise := torch.randn_like(mean)) * log_std.exp()
            draws[rows] = torch.stack([x, after, time.expand_as(x)], 1)[rows]
            logprobs[rows], x = normal_logprob(noise, log_std), after
        return Sample(x, logprobs, draws)

    def _sample_noise(self, features: Tensor, x: Tensor) -> Sample:
        """Every step is noisy. The log-prob is the mean over the chain, which is the draws."""
        chain, terms = [x], [normal_logprob(x, torch.zeros_like(x))]
        for time in self._times(features):
            mean, log_std = self.noise_step(features, x, time)
            chain.append(x := mean + (noise := torch.randn_like(x)) * log_std.exp())
            terms.append(normal_logprob(noise, log_std))
        return Sample(x, torch.stack(terms).mean(0), torch.stack(chain, 1))

    def _euler(self, inputs: Tensor, x: Tensor) -> Tensor:
        return x - self.velocity(inputs).view_as(x) / self._keys.flow_steps

    def _times(self, features: Tensor) -> list[Tensor]:
        steps = self._keys.flow_steps
        return [features.new_full((len(features), 1, 1), 1 - k / steps) for k in range(steps)]

    def _inputs(self, features: Tensor, x: Tensor, time: Tensor) -> Tensor:
        angles = time[:, 0] * (math.pi / 2) * 2 ** torch.arange(_FREQUENCIES, device=x.device)
        return torch.cat([features, x.flatten(1), angles.sin(), angles.cos()], -1)


def _scores(x: Tensor, mean: Tensor, log_std: Tensor) -> Scores:
    entropy = (log_std + (0.5 + HALF_LOG_2PI)).sum(-1)
    return Scores(normal_logprob((x - mean) / log_std.exp(), log_std), entropy)


class Flow(ActionPolicy):
    def __init__(self, spaces: Spaces, keys: PolicyConfig) -> None:
        super().__init__(spaces, keys.chunk)
        self.encoder = Encoder(spaces)
        self.expert = Expert(self.encoder.size, spaces.action_size, keys)
        self.critic = Value(spaces, keys.hidden)

    def act(self, observations: Observations) -> Tensor:
        return self.expert.act(self.encoder(observations))

    def sample(self, observations: Observations) -> Sample:
        return self.expert.sample(self.encoder(observations))

    def score(self, observations: Observations, draws: Tensor) -> Scores:
        return self.expert.score(self.encoder(observations), draws)

    def value(self, observations: Observations) -> Tensor:
        return self.critic(observations)

    def imitation_loss(self, observations: Observations, actions: Tensor) -> Tensor:
        return self.expert.imitation_loss(self.encoder(observations), actions)
