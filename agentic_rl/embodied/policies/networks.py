"""The layers that policies and critics are made of."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from agentic_rl.embodied.policies.base import Observations
from agentic_rl.embodied.spaces import STATE, Spaces

_IMAGE_FEATURES = 128
_LARGE_PRODUCT = 2**21  # multiplications


class Mlp(nn.Module):
    """A multilayer perceptron.

    With a `gain`, it starts orthogonal, and its last layer has that scale.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        activation: Callable[[Tensor], Tensor],
        gain: float | None = None,
        *,
        layer_norm: bool = False,
    ) -> None:
        super().__init__()
        layers = [nn.Linear(*pair) for pair in pairwise(sizes)]
        for layer in layers if gain else ():
            nn.init.orthogonal_(
                layer.weight, gain if gain and layer is layers[-1] else math.sqrt(2)
            )
            nn.init.zeros_(layer.bias)
        self.layers, self._activation, self._norms = nn.ModuleList(layers), activation, layer_norm

    def forward(self, x: Tensor) -> Tensor:
        *hidden, last = cast("list[nn.Linear]", self.layers)
        for weight, bias in ((layer.weight, layer.bias) for layer in hidden):
            if len(x) * weight.numel() >= _LARGE_PRODUCT and x.ndim == 2:
                x = x.mm(weight.T).add_(bias)  # a device's own kernel may replace only `mm`
            else:
                x = functional.linear(x, weight, bias)
            x = self._activation(functional.layer_norm(x, x.shape[-1:]) if self._norms else x)
        return functional.linear(x, last.weight, last.bias)


class Encoder(nn.Module):
    """Gives [batch, size]: the state, beside a small CNN's features of each image."""

    def __init__(self, spaces: Spaces) -> None:
        super().__init__()
        self._keys, self._has_state = list(spaces.images), bool(spaces.state_size)
        self.cnns = nn.ModuleList(_cnn(*shape) for shape in spaces.images.values())
        self.size = spaces.state_size + _IMAGE_FEATURES * len(self._keys)

    def forward(self, observations: Observations) -> Tensor:
        if not self._keys:
            return observations[STATE]
        images = (observations[key].permute(0, 3, 1, 2) / 255 - 0.5 for key in self._keys)
        features = [cnn(image) for cnn, image in zip(self.cnns, images, strict=True)]
        return torch.cat(features + ([observations[STATE]] if self._has_state else []), -1)


class Value(nn.Module):
    def __init__(self, spaces: Spaces, hidden: Sequence[int]) -> None:
        super().__init__()
        self.encoder = Encoder(spaces)
        self.head = Mlp([self.encoder.size, *hidden, 1], torch.tanh, gain=1.0)

    def forward(self, observations: Observations) -> Tensor:
        return self.head(self.encoder(observations)).squeeze(-1)


def _cnn(height: int, width: int, channels: int) -> nn.Module:
    """It halves the image until no side is above 8."""
    layers: list[nn.Module] = []
    while not layers or max(height, width) > 8:
        layers += [nn.Conv2d(channels, 32, 3, stride=2, padding=1), nn.ReLU()]
        height, width, channels = (height + 1) // 2, (width + 1) // 2, 32
    features = nn.Linear(height * width * channels, _IMAGE_FEATURES)
    return nn.Sequential(*layers, nn.Flatten(), features, nn.LayerNorm(_IMAGE_FEATURES), nn.Tanh())
