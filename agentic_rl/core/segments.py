"""The layout that lets attention run over sequences that share prefixes."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Segments:
    """A run of tokens cut into segments, each continuing a path through the earlier ones.

    A segment's keys are its ancestors' tokens followed by its own, so attention within it is
    causal and aligned at the bottom right.
    """

    query_lengths: list[int]
    key_lengths: list[int]
    key_index: Tensor  # every segment's keys in turn, as positions in the run of tokens
