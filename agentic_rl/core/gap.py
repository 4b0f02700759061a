"""How far the trainer's log-probs are from the sampler's, where both had the same weights."""

from torch import Tensor

from agentic_rl.core.algorithm import Metrics

MAX, MEAN, TOKENS = "logprob_gap/max", "logprob_gap/mean", "logprob_gap/tokens"


def gap_metrics(differences: Tensor) -> Metrics:
    if not len(gaps := differences.abs()):
        return {}
    return {MAX: float(gaps.max()), MEAN: float(gaps.mean()), TOKENS: len(gaps)}


def pool(first: Metrics, second: Metrics) -> Metrics:
    """All the metrics of both, with the gap taken over the tokens of both."""
    if TOKENS not in first or TOKENS not in second:
        return first | second
    tokens = first[TOKENS] + second[TOKENS]
    mean = (first[MEAN] * first[TOKENS] + second[MEAN] * second[TOKENS]) / tokens
    return first | second | {MAX: max(first[MAX], second[MAX]), MEAN: mean, TOKENS: tokens}
