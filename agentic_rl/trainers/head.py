"""The output head: from hidden states to log-probs and entropy, without the full logits.

It works through the vocabulary in chunks, so the weight is read once and each product is large.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from agentic_rl.core.model import TokenOutputs
from agentic_rl.core.token_masks import TokenMasks

CHUNK_LOGITS = 2**22  # 16 MiB in float32, for a CPU's cache
_ACCELERATOR_CHUNK_LOGITS = 2**26  # enough work to hide the launches of its kernels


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
        chunks = logit_chunks(hidden, weight, sampling)
        summary = _merge([_summarize(logits, targets - rows.start) for rows, logits in chunks])
        if group:  # to the merge, another rank's shard is just another chunk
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
    ) -> tuple[Tensor, Tensor, None, None, None]:
        hidden, weight, targets, log_total, entropy = ctx.saved_tensors
        temperature = ctx.sampling.temperature
        at_target = torch.zeros_like(entropy) if d_logprobs is None else d_logprobs / temperature
        d_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        d_weight = torch.empty_like(weight)
        for rows, logits in logit_chunks(hidden, weight, ctx.sampling):
            # By the scaled logits, d logprob = onehot - p and d entropy = -p * (log p + entropy).
            log_p = logits.sub_(log_total[:, None])
            factor = at_target[:, None]
            if d_entropy is not None:
                factor = factor + (d_entropy / temperature)[:, None] * (log_p + entropy[:, None])
            column, inside = _locate(targets - rows.start, logits.shape[1])
            d_logits = log_p.exp_().mul_(-factor)
            d_logits = d_logits.scatter_add_(1, column, (at_target * inside)[:, None])
            d_logits = d_logits.to(weight.dtype)
            d_hidden += d_logits @ weight[rows]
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
    logits = CHUNK_LOGITS if hidden.is_cpu else _ACCELERATOR_CHUNK_LOGITS
    size = max(1, logits // max(1, len(hidden)))
    for start in range(0, len(weight), size):
        rows = slice(start, start + size)
        chunk = (hidden @ weight[rows].T).float().div_(sampling.temperature[:, None])
        if sampling.masks:
            sampling.masks.apply_(chunk, sampling.first_id + start)
        yield rows, chunk
        del chunk  # or it would stay beside the next one


def _summarize(logits: Tensor, targets: Tensor) -> Tensor:
    """One chunk's log-sum-exp, its entropy on its own, and the target's logit or else zero."""
    column, inside = _locate(targets, logits.shape[1])
    target_logit = logits.gather(1, column).squeeze(1) * inside
    largest = logits.amax(1)
    shifted = logits.sub_(largest[:, None])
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
