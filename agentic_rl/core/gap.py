"""How far the trainer's log-probs are from the sampler's, where both had the same weights."""

import math

import torch
from torch import Tensor

from agentic_rl.core.loop import Metrics

MAX, MEAN, TOKENS = "logprob_gap/max", "logprob_gap/mean", "logprob_gap/tokens"
GUARDED = "logprob_gap/guarded"  # the figure that has a limit
_ENOUGH_TOKENS = 64  # fewer count for less, as one rounded logit could decide their mean
_LOW_TEMPERATURE = 0.5


def gap_metrics(differences: Tensor, temperatures: Tensor | None = None) -> Metrics:
    """Returns the gap's metrics, given each token's difference and temperature (both `[tokens]`).

    A low temperature magnifies the logits' rounding, so such tokens' gaps are multiplied by it.
    They are judged apart from the others, whose gap they would otherwise dilute.
    """
    if not len(gaps := differences.abs()):
        return {}
    temperatures = torch.ones_like(gaps) if temperatures is None else temperatures
    # A few NaNs are the batch's doing, and skip its update. Mostly NaNs are the weights'.
    if 2 * (is_number := ~gaps.isnan()).count_nonzero() > len(gaps):
        gaps, temperatures = masked(gaps, is_number), masked(temperatures, is_number)
    is_low = temperatures < _LOW_TEMPERATURE
    guarded = max(_guarded(masked(gaps, ~is_low)), _guarded((gaps * temperatures)[is_low]))
    return {MAX: float(gaps.max()), MEAN: float(gaps.mean()), TOKENS: len(gaps), GUARDED: guarded}


def masked(values: Tensor, mask: Tensor) -> Tensor:
    """Returns `values[mask]`. Most masks keep all of a step's tokens, which then need no copy."""
    return values if mask.all() else values[mask]


def usual_limit(dtype: torch.dtype) -> float:
    """Returns the mean gap that rounding alone stays under."""
    return 1e-3 if dtype == torch.float32 else 0.1


def _guarded(gaps: Tensor) -> float:
    total = float(gaps.sum())
    return math.inf if math.isnan(total) else total / max(len(gaps), _ENOUGH_TOKENS)


def pool(first: Metrics, second: Metrics) -> Metrics:
    """Returns the metrics of both, with each model's gap over all its tokens.

    The worse one is guarded.
    """
    pooled = first | second
    for count in (key for key in first if key.endswith(TOKENS) and key in second):
        mean, *largest = (count.removesuffix(TOKENS) + key for key in (MEAN, MAX, GUARDED))
        pooled[count] = first[count] + second[count]
        pooled[mean] = (first[mean] * first[count] + second[mean] * second[count]) / pooled[count]
        pooled |= {key: max(first[key], second[key]) for key in largest}
    return pooled
