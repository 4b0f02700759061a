"""Rows side by side, for a model that can neither branch nor tell packed rows apart."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from agentic_rl.batching.forest import join
from agentic_rl.core.batch import Row
from agentic_rl.core.image import Image


@dataclass(frozen=True)
class Block:
    """Padded on the right, where a causal model needs no mask to ignore it."""

    tokens: Tensor  # [rows, length]
    predictors: Tensor  # in the flattened tokens
    targets: Tensor
    images: tuple[Image, ...] = ()


def build_block(rows: Sequence[Row]) -> Block:
    """With no rows, it has two tokens that predict nothing."""
    if not rows:
        return Block(torch.zeros(1, 2, dtype=torch.long), join([]), join([]))
    tokens = pad_sequence([torch.from_numpy(row.inputs.ids()) for row in rows], batch_first=True)
    predictors = [n * tokens.shape[1] + row.actions - 1 for n, row in enumerate(rows)]
    return Block(tokens, join(predictors), join([row.targets for row in rows]), rows[0].images)
