"""The Jensen-Shannon divergence between two models' next tokens, without the full logits."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from agentic_rl.core.model import DistilledOutputs, TokenOutputs
from agentic_rl.core.token_masks import TokenMasks
from agentic_rl.trainers.head import (
    Sampling,
    VocabularyShard,
    logit_chunks,
    scaled_logits,
    token_outputs,
)


@dataclass(frozen=True)
class Predictions:
    """The hidden states and the head that a model's next-token distributions follow from."""

    hidden: Tensor  # for each action token
    vocabulary: VocabularyShard


def policy_outputs(
    own: Predictions,
    targets: Tensor,
    temperature: Tensor,
    masks: TokenMasks | None,
    teacher: Predictions | None,
) -> TokenOutputs | DistilledOutputs:
    outputs = token_outputs(own.hidden, own.vocabulary, targets, temperature, masks)
    if teacher is None:
        return outputs
    if not len(targets):  # a filler micro-batch, whose gradient of zero the head already gives
        return DistilledOutputs(*outputs, outputs.logprobs.clone())
    return DistilledOutputs(*outputs, js_divergence(own, teacher, temperature, masks))


def js_divergence(
    student: Predictions, teacher: Predictions, temperature: Tensor, masks: TokenMasks | None = None
) -> Tensor:
    """Returns the divergence at each action token.

    Both vocabularies must be split alike. The student's hidden gradient covers one shard.
    """
    weight, group = student.vocabulary.weight, student.vocabulary.group
    teacher_tensors = (teacher.hidden.detach(), teacher.vocabulary.weight.detach())
    sampling = Sampling(temperature, masks, student.vocabulary.first_id)
    return _Divergence.apply(student.hidden, weight, *teacher_tensors, sampling, group)


class _Divergence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        hidden, weight, their_hidden, their_weight, sampling, group = inputs
        pairs = ((hidden, weight), (their_hidden, their_weight))
        totals = torch.stack([_log_total(*pair, sampling, group) for pair in pairs])
        kls = torch.zeros_like(totals)  # from each of the two to their mixture
        for _, log_p, excess in _chunks(sampling, *inputs[:4], totals):
            kls += (log_p.exp_() * excess).sum(2)
        if group:
            dist.all_reduce(kls, group=group)
        ctx.save_for_backward(*inputs[:4], totals, kls[0])
        ctx.sampling = sampling
        return kls.mean(0)

    @staticmethod
    def backward(ctx: Any, d_divergence: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, totals, own_kl = ctx.saved_tensors
        hidden, weight, temperature = inputs[0], inputs[1], ctx.sampling.temperature
        d_hidden = torch.zeros_like(hidden, dtype=torch.float32)
        d_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        factor = (d_divergence / temperature / 2)[:, None]
        for rows, log_p, excess in _chunks(ctx.sampling, *inputs, totals):
            # By the student's scaled logits, it is p * (log(p / mixture) - KL(p || mixture)) / 2.
            d_logits = (log_p[0].exp() * (excess[0] - own_kl[:, None]) * factor).to(weight.dtype)
            d_hidden += d_logits @ weight[rows]
            if d_weight is not None:
                torch.mm(d_logits.T, hidden, out=d_weight[rows])
        return d_hidden.to(hidden.dtype), d_weight, None, None, None, None


def _log_total(
    hidden: Tensor, weight: Tensor, sampling: Sampling, group: dist.ProcessGroup | None
) -> Tensor:
    temperature, unshifted = sampling.temperature, torch.zeros_like(sampling.temperature)
    chunks = logit_chunks(hidden, weight, sampling)
    parts = [scaled_logits(raw, temperature, unshifted).logsumexp(1) for _, raw in chunks]
    total = torch.stack(parts).logsumexp(0)
    if not group:
        return total
    everyone = [torch.empty_like(total) for _ in range(group.size())]
    dist.all_gather(everyone, total, group)
    return torch.stack(everyone).logsumexp(0)


def _chunks(sampling: Sampling, *tensors: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """For the student and the teacher: log-probs, and how far they exceed the mixture's."""
    hidden, weight, their_hidden, their_weight, totals = tensors
    ours = logit_chunks(hidden, weight, sampling)
    theirs = logit_chunks(their_hidden, their_weight, sampling)
    for (rows, our_raw), (_, their_raw) in zip(ours, theirs, strict=True):
        log_p = scaled_logits(torch.stack([our_raw, their_raw]), sampling.temperature, totals)
        yield rows, log_p, log_p - (torch.logaddexp(*log_p) - math.log(2))
