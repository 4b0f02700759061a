"""What stands in for weight files and devices in a dry run of the `hf` trainer."""

from typing import Any

import torch
from torch import Tensor

from agentic_rl.core.parallelism import Parallelism
from agentic_rl.models.architecture import reshapes_logits
from agentic_rl.models.delta_net import kernel_bytes
from agentic_rl.trainers.dry_run.stand_ins import stand_in
from agentic_rl.trainers.hf.scorer import Scorer
from agentic_rl.weights.hf_model import empty_model


def install(parallelism: Parallelism) -> None:
    vars(torch)["meta"] = torch.cpu  # FSDP takes streams and events from the device's module
    fsdp = "torch.distributed.fsdp._fully_shard"
    stand_in(f"{fsdp}._fsdp_param_group.FSDPParamGroup._validate_no_meta_params", lambda _: None)
    stand_in(f"{fsdp}._fsdp_init._get_device_from_mesh", lambda _: torch.device("meta"))
    stand_in(f"{fsdp}._fully_shard._get_device_from_mesh", lambda _: torch.device("meta"))
    stand_in("torch.nn.functional.scaled_dot_product_attention", _fused_attention)
    stand_in("agentic_rl.trainers.hf.delta_net._kernel", lambda _: _fused_delta_rule)
    stand_in("agentic_rl.trainers.hf.model.load_model", empty_model)
    stand_in("agentic_rl.trainers.hf.model.Scorer", lambda *a, **k: Scorer(*a, **k).to("meta"))
    stand_in(
        "agentic_rl.trainers.hf.model.HfModel._head_is_one_product",  # which compares values
        lambda own: not reshapes_logits(own._model.config.get_text_config()),
    )


def _fused_attention(
    q: Tensor, k: Tensor, v: Tensor, attn_mask: Tensor | None = None, **options: Any
) -> Tensor:
    """On the meta device torch would choose the plain formula, which keeps all the scores."""
    if (copies := q.shape[1] // k.shape[1]) > 1:
        k, v = k.repeat_interleave(copies, 1), v.repeat_interleave(copies, 1)
    bias = None if attn_mask is None else attn_mask.to(q.dtype).expand(*q.shape[:3], -1)
    attend = torch.ops.aten._scaled_dot_product_efficient_attention
    return attend(q, k, v, bias, True, is_causal=options.get("is_causal", False))[0]


def _fused_delta_rule(
    *qkv: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor, **_: Any
) -> tuple[Tensor, Tensor]:
    """On the meta device transformers would loop over chunks, for millions of operators a step."""
    return _DeltaRule.apply(*qkv, g, beta, initial_state)


class _DeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        _, k, v, _, _, state = inputs
        size = kernel_bytes(k.shape[:2].numel(), k.shape[2], k.shape[3], v.shape[3])
        ctx.save_for_backward(*inputs, k.new_empty(size, dtype=torch.uint8))
        return v.new_zeros(v.shape), torch.zeros_like(state)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> tuple[Tensor, ...]:
        *inputs, _working = ctx.saved_tensors
        return tuple(map(torch.zeros_like, inputs))
