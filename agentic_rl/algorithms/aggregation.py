"""How token losses add up to one number, expressed as a weight for each token."""

from typing import Literal

import torch
from torch import Tensor

Aggregation = Literal[
    "token-mean", "seq-mean-token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm"
]


def loss_weights(episode: Tensor, aggregation: Aggregation, nominal_length: int = 1) -> Tensor:
    """`episode` names the episode of every action token of one optimizer update.

    A "sequence" is a whole episode, however many rows it takes. Its tokens stand together.
    """
    _, owner, lengths = episode.unique_consecutive(return_inverse=True, return_counts=True)
    ones = torch.ones(len(episode))
    match aggregation:
        case "token-mean":
            return ones / len(episode)
        case "seq-mean-token-mean":
            return ones / (lengths[owner] * len(lengths))
        case "seq-mean-token-sum":
            return ones / len(lengths)
        case "seq-mean-token-sum-norm":
            return ones / (len(lengths) * nominal_length)
