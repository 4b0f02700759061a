"""The output head: from hidden states to log-probs and entropy, without the full logits.

It works through the vocabulary in chunks, so the weight is read once and each product is large.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from agentic_rl.core.model import TokenOutputs
from agentic_rl.core.token_masks import BANNED_LOGIT, TokenMasks

CHUNK_LOGITS = 2**22  # 16 MiB in float32, for a CPU's cache
_ACCELERATOR_CHUNK_LOGITS = 2**26  # enough work to hide the launches of its kernels
_ALIGNMENT = 128  # a product of another width gets a slower kernel, or is padded


@dataclass(frozen=True)
class VocabularyShard:
    weight: Tensor
    first_id: int = 0
    group: dist.ProcessGroup | None = None  # whose ranks hold the other shards


@dataclass(frozen=True)
class Sampling:
    """How a shard's logits become those that the action tokens were drawn from."""

    temperature: Tensor
    masks: TokenMasks | None
    first_id: int  # of the shard


def token_outputs(
    hidden: Tensor,
    vocabulary: VocabularyShard,
    targets: Tensor,
    temperature: Tensor,
    masks: TokenMasks | None = None,
) -> TokenOutputs:
    """Score each target from its row of `hidden`, whose gradient covers only this shard."""
    weight, local_targets = vocabulary.weight, targets - vocabulary.first_id
    sampling = Sampling(temperature, masks, vocabulary.first_id)
    outputs = _ChunkedHead.apply(hidden, weight, local_targets, sampling, vocabulary.group)
    return TokenOutputs(*outputs)


def token_values(hidden: Tensor, weight: Tensor) -> Tensor:
    """A critic's value for each row of `hidden`, in float32. `weight` is [1, hidden size]."""
    if not len(hidden):  # a filler micro-batch, whose gradient of zero must not need a product
        return hidden[:, 0].float() + weight[0, :0]
    return hidden.float() @ weight[0].float()


class _ChunkedHead(torch.autograd.Function):
    """Keeps no logits: the backward pass computes each chunk's again."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        sampling: Sampling,
        group: dist.ProcessGroup | None,
    ) -> tuple[Tensor, Tensor]:
        if len(hidden):
            chunks = logit_chunks(hidden, weight, sampling)
            summary = _merge([_summarize(raw, targets - r.start, sampling) for r, raw in chunks])
        else:  # a filler micro-batch, as it is on every rank of the group
            summary = hidden.new_zeros((3, 0), dtype=torch.float32)
        if group and len(hidden):  # to the merge, another rank's shard is just another chunk
            everyone = [torch.empty_like(summary) for _ in range(group.size())]
            dist.all_gather(everyone, summary, group)
            summary = _merge(everyone)
        log_total, entropy, target_logit = summary
        ctx.save_for_backward(hidden, weight, targets, log_total, entropy)
        ctx.sampling = sampling
        ctx.set_materialize_grads(False)
        return target_logit - log_total, entropy.clone()

    @staticmethod
    def backward(
        ctx: Any, d_logprobs: Tensor | None, d_entropy: Tensor | None
    ) -> tuple[Tensor, Tensor | None, None, None, None]:
        hidden, weight, targets, log_total, entropy = ctx.saved_tensors
        learns = ctx.needs_input_grad[1]  # under LoRA the head is frozen
        if not len(hidden):
            d_weight = torch.zeros_like(weight) if learns else None
            return torch.zeros_like(hidden), d_weight, None, None, None
        temperature = ctx.sampling.temperature
        at_target = torch.zeros_like(entropy) if d_logprobs is None else d_logprobs / temperature
        d_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        d_weight = torch.empty_like(weight) if learns else None
        for rows, raw in logit_chunks(hidden, weight, ctx.sampling):
            # By the scaled logits, d logprob = onehot - p and d entropy = -p * (log p + entropy).
            log_p = scaled_logits(raw, temperature, log_total)
            factor = -at_target[:, None]
            if d_entropy is not None:
                slope = -(d_entropy / temperature)[:, None]
                factor = torch.addcmul(factor + slope * entropy[:, None], log_p, slope)
            column, inside = _locate(targets - rows.start, raw.shape[1])
            p = log_p.exp_()
            # Its two terms may nearly cancel, so they are added before the rounding.
            of_target = p.gather(1, column) * factor.expand_as(p).gather(1, column)
            of_target += (at_target * inside)[:, None]
            d_logits = torch.mul(p, factor, out=raw).scatter_(1, column, of_target.to(raw.dtype))
            d_hidden += d_logits @ weight[rows]
            if d_weight is None:
                continue
            if hidden.is_cpu:  # whose fastest product has no `out`
                d_weight[rows] = d_logits.T @ hidden
            else:
                torch.mm(d_logits.T, hidden, out=d_weight[rows])
        return d_hidden.to(hidden.dtype), d_weight, None, None, None


def working_bytes(*, is_cpu: bool) -> int:
    """The most that its chunks take at once: about four copies of one, in float32."""
    return 16 * (CHUNK_LOGITS if is_cpu else _ACCELERATOR_CHUNK_LOGITS)


def logit_chunks(
    hidden: Tensor, weight: Tensor, sampling: Sampling
) -> Iterator[tuple[slice, Tensor]]:
    """Raw logits, [action tokens, width] in the weight's dtype, with any masks applied.

    Widths are multiples of 128, but for a last chunk with the rest of a shard that is not.
    """
    logits = CHUNK_LOGITS if hidden.is_cpu else _ACCELERATOR_CHUNK_LOGITS
    width = max(1, logits // len(hidden) // _ALIGNMENT) * _ALIGNMENT
    aligned = len(weight) - len(weight) % _ALIGNMENT
    for start, stop in pairwise(sorted({*range(0, aligned, width), aligned, len(weight)})):
        chunk = hidden @ weight[start:stop].T
        if sampling.masks:
            sampling.masks.apply_(chunk, sampling.first_id + start)
        yield slice(start, stop), chunk
        del chunk  # or it would stay beside the next one


def scaled_logits(raw: Tensor, temperature: Tensor, shift: Tensor) -> Tensor:
    """Returns `raw / temperature - shift` in float32, in one pass. It may overwrite `raw`."""
    out = raw if raw.dtype == torch.float32 else None
    return torch.addcdiv(-shift[..., None], raw, temperature[:, None], out=out)


def _summarize(raw: Tensor, targets: Tensor, sampling: Sampling) -> Tensor:
    """One chunk's log-sum-exp, its entropy on its own, and the target's logit or else zero."""
    column, inside = _locate(targets, raw.shape[1])
    temperature, top = sampling.temperature, raw.amax(1).float()
    target_logit = raw.gather(1, column).squeeze(1) * inside / temperature
    largest = shift = top / temperature
    if sampling.masks:
        # Where all are banned, the last bit of a quotient would overflow exp(), so make them zeros.
        temperature = temperature.masked_fill(top < BANNED_LOGIT / 2, -1e15 * BANNED_LOGIT)
        shift = top / temperature
    shifted = scaled_logits(raw, temperature, shift)
    mass = shifted.exp()
    total = mass.sum(1)
    entropy = total.log() - mass.mul_(shifted).sum(1) / total
    return torch.stack([largest + total.log(), entropy, target_logit])


def _merge(summaries: list[Tensor]) -> Tensor:
    """The summary of several chunks together, by the chain rule of entropy."""
    log_totals, entropies, target_logits = torch.stack(summaries).unbind(1)
    log_share = log_totals.log_softmax(0)
    entropy = (log_share.exp() * (entropies - log_share)).sum(0)
    return torch.stack([log_totals.logsumexp(0), entropy, target_logits.sum(0)])


def _locate(targets: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """A valid column for every row, and whether it is the target's. Avoids a host sync."""
    column = targets.clamp(0, width - 1)
    return column[:, None], column == targets
