"""Choosing each generation's next token from its logits."""

import math

import numpy as np
import torch
from torch import Tensor

from agentic_rl.core.sampling import Alternatives, SamplingSettings
from agentic_rl.core.token_masks import TokenMasks
from agentic_rl.samplers.drawing import penalize_repeats_
from agentic_rl.samplers.embedded.scheduler import Generation


@torch.inference_mode()
def choose(
    logits: Tensor, generations: list[Generation], ends: frozenset[int]
) -> list[tuple[int, float, Alternatives]]:
    """A token, its log-prob and any alternatives for each row. `logits` is overwritten."""
    if any(generation.settings.constraint for generation in generations):
        masks = TokenMasks.of(generation.mask() for generation in generations)
        masks.to(logits.device).apply_(logits, banned=-math.inf)
    temperature = logits.new_tensor([g.settings.logprob_temperature for g in generations])
    logprobs = torch.log_softmax(logits.div_(temperature[:, None]), dim=1)
    for scores, generation in zip(logits, generations, strict=True):
        _restrict(scores, generation, ends)
    tokens = _gumbel_max(logits, generations)
    chosen = logprobs.gather(1, tokens[:, None]).squeeze(1).tolist()
    if not all(map(math.isfinite, chosen)):
        raise FloatingPointError("the model's logits are not finite; its weights have diverged")
    likeliest = (_likeliest(logprobs, row, g) for row, g in enumerate(generations))
    return list(zip(tokens.tolist(), chosen, likeliest, strict=True))


def _likeliest(logprobs: Tensor, row: int, generation: Generation) -> Alternatives:
    if not generation.wanted_alternatives:
        return ()
    best = logprobs[row].topk(generation.wanted_alternatives)
    return tuple(zip(best.indices.tolist(), best.values.tolist(), strict=True))


def _restrict(scores: Tensor, generation: Generation, ends: frozenset[int]) -> None:
    settings = generation.settings
    if generation.banned:
        scores[list(generation.banned)] = -torch.inf
    if not generation.may_stop:
        scores[list(ends)] = -torch.inf
    if settings.repetition_penalty != 1:
        penalize_repeats_(scores, _seen(scores, generation), settings.repetition_penalty)
    if settings.presence_penalty or settings.frequency_penalty:
        seen, counts = scores.new_tensor(generation.sampled_ids).long().unique(return_counts=True)
        penalty = settings.presence_penalty + settings.frequency_penalty * counts
        scores[seen] -= penalty / settings.logprob_temperature
    if (lowest := _lowest_allowed(scores, settings)) is not None:
        scores.masked_fill_(scores < lowest, -torch.inf)


def _seen(scores: Tensor, generation: Generation) -> Tensor:
    """Whether each id is among the generation's tokens. Only the new ones are read."""
    if generation.is_seen is None:
        generation.is_seen = torch.zeros_like(scores, dtype=torch.bool)
    generation.is_seen[generation.tokens[generation.seen_tokens :]] = True
    generation.seen_tokens = len(generation.tokens)
    return generation.is_seen


def _lowest_allowed(scores: Tensor, settings: SamplingSettings) -> Tensor | None:
    """Applies min-p, then top-k, then top-p to what is left."""
    if settings.temperature == 0:
        return scores.max()
    if not (settings.min_p or settings.top_k or settings.top_p < 1):
        return None
    best = scores.topk(min(settings.top_k or len(scores), len(scores))).values
    if settings.min_p:
        best = best[best >= best[0] + math.log(settings.min_p)]
    if settings.top_p < 1:
        best = best[: int((best.softmax(0).cumsum(0) < settings.top_p).sum()) + 1]
    return best[-1] if len(best) else None  # empty only if the scores are NaN


def _gumbel_max(scores: Tensor, generations: list[Generation]) -> Tensor:
    """Draw a block of the vocabulary by its total probability, then a token in that block.

    Gumbel-max, unlike an inverse CDF, all but ignores the rounding noise that batch mates cause.
    Doing it twice is as exact, and needs noise for only the square root of the vocabulary.
    """
    width = 2 ** math.ceil(math.log2(scores.shape[1]) / 2)
    if missing := -scores.shape[1] % width:
        scores = torch.nn.functional.pad(scores, (0, missing), value=-torch.inf)
    blocks = scores.unflatten(1, (-1, width))
    count = blocks.shape[1]
    noise = np.stack([generation.noise(count + width) for generation in generations])
    block_noise, token_noise = torch.from_numpy(noise).to(scores).split([count, width], dim=1)
    masses = scores.softmax(1).view_as(blocks).sum(2)  # a third of the passes of `logsumexp`
    block = (masses.log_() + block_noise).argmax(1)
    within = (blocks[torch.arange(len(block)), block] + token_noise).argmax(1)
    return block * width + within
