"""Recording routes on vllm-ascend 0.23.0, whose routers see the tokens in layouts of their own.

It leaves vLLM's recorder in place, which knows none of them. With expert parallelism, that one
raises for engines with unequal batches, and keeps only the first tensor rank's tokens.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad


def replace_recorder() -> None:
    """Call it before any graph is captured."""
    from vllm.distributed import get_tp_group
    from vllm.forward_context import get_forward_context
    from vllm.model_executor.layers.fused_moe.routed_experts_capturer import RoutedExpertsCapturer

    def capture(recorder: Any, layer_id: int, topk_ids: Tensor) -> None:
        own = own_tokens(topk_ids, get_forward_context(), recorder.dp_rank, get_tp_group())
        recorder.device_buffer[: len(own), layer_id] = own

    RoutedExpertsCapturer.capture = capture


def own_tokens(chosen: Tensor, context: Any, engine: int, tensor_group: Any) -> Tensor:
    """Returns the routes of all this engine's tokens. It reads nothing from the device."""
    tokens, exchange = context.num_tokens, context.moe_comm_type.name
    if exchange == "ALLTOALL":  # the engine's tokens, split among its tensor ranks
        chosen = _joined(chosen, tokens, tensor_group)
    elif exchange != "ALLGATHER":  # MC2 first pads them, so that the parts are equal
        chosen = _joined(chosen, len(chosen) * tensor_group.world_size, tensor_group)
    elif context.dp_metadata:  # every engine's tokens, each padded to the most
        chosen = chosen.chunk(len(context.dp_metadata.num_tokens_across_dp_cpu))[engine]
    return chosen[:tokens]


def _joined(part: Tensor, tokens: int, group: Any) -> Tensor:
    """Undoes `tensor_split`, which gives the first parts one token more. None is empty."""
    if (ranks := group.world_size) == 1:
        return part
    each, longer = divmod(max(tokens, ranks), ranks)
    if not longer:
        return group.all_gather(part.contiguous(), dim=0)
    padded = pad(part, (0, 0, 0, each + 1 - len(part)))
    parts = group.all_gather(padded, dim=0).unflatten(0, (ranks, -1))
    return torch.cat([parts[:longer].flatten(0, 1), parts[longer:, :each].flatten(0, 1)])
