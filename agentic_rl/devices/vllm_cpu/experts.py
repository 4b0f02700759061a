"""vLLM's fused mixture-of-experts layer, one expert at a time."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import UnquantizedFusedMoEMethod

from agentic_rl.devices.kernels import swiglu


class PlainExperts(UnquantizedFusedMoEMethod):
    """A tensor-parallel worker holds a slice of each expert, and vLLM sums their results."""

    @property
    def is_monolithic(self) -> bool:
        return True  # so that it routes too: vLLM's router is a compiled kernel

    def apply_monolithic(self, layer: Any, x: Tensor, router_logits: Tensor, **_: Any) -> Tensor:
        shares, chosen = router_logits.float().softmax(1).topk(layer.top_k)
        if layer.renormalize:
            shares /= shares.sum(1, keepdim=True)
        output = torch.zeros_like(x)
        for expert in chosen.unique().tolist():
            tokens, place = torch.where(chosen == expert)
            result = swiglu(x[tokens] @ layer.w13_weight[expert].T) @ layer.w2_weight[expert].T
            output.index_add_(0, tokens, result * shares[tokens, place, None].to(x.dtype))
        return output
