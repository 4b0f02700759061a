"""transformers' gated delta nets over a prefix forest.

A branch continues from its parent's recurrent state and convolution window, and autograd carries
its gradient back through both. The kernel is the one that transformers picks for the device.
"""

import inspect
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.functional import conv1d, softplus
from torch.utils.checkpoint import checkpoint
from transformers.activations import ACT2FN

from agentic_rl.core.segments import Segments
from agentic_rl.models.architecture import has_vision
from agentic_rl.trainers.hf.scan import NO_TOKEN, Call, Scan

_Scans = WeakKeyDictionary[Segments, Scan]
_Arguments = tuple[Any, dict[str, Any]]


def fork_at_branches(model: Any) -> None:
    """Makes the recurrent layers follow the `segments` that the model is called with."""
    scans = _Scans()  # all layers use the same
    for layer in model.get_decoder().layers:
        if hasattr(layer, "linear_attn"):
            layer.linear_attn.forward = partial(_forward, layer.linear_attn, scans)
            layer.register_forward_pre_hook(_segments_as_mask, with_kwargs=True)
    if has_vision(model.config):  # its encoder attends to patches, which form no forest
        encoder = model.get_encoder(modality="image")
        encoder.set_attn_implementation("sdpa")
        encoder.register_forward_pre_hook(_without_segments, with_kwargs=True)


def _segments_as_mask(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> _Arguments:
    """In transformers 5.5, a decoder layer passes nothing else on to its delta net."""
    return args, kwargs | {"attention_mask": kwargs["segments"]}


def _without_segments(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> _Arguments:
    return args, {name: value for name, value in kwargs.items() if name != "segments"}


def _forward(
    net: Any, scans: _Scans, /, hidden_states: Tensor, attention_mask: Segments, **_: Any
) -> Tensor:
    """From and to [1, tokens, hidden size]."""
    if (segments := attention_mask) not in scans:
        scans[segments] = Scan(segments, net.conv_kernel_size - 1, hidden_states.device)
    qkv, gate, b, a = (part[0] for part in _project(net, hidden_states))
    decay = -net.A_log.float().exp() * softplus(a.float() + net.dt_bias)
    mixed = _recur(net, scans[segments], qkv, decay, b.sigmoid())
    normed = net.norm(mixed.flatten(0, 1), gate.reshape(-1, net.head_v_dim))
    return net.out_proj(normed.view(1, len(mixed), -1))


def _project(net: Any, x: Tensor) -> tuple[Tensor, ...]:
    if not hasattr(net, "in_proj_qkvz"):
        return net.in_proj_qkv(x), net.in_proj_z(x), net.in_proj_b(x), net.in_proj_a(x)
    # Qwen3-Next interleaves them by head.
    *qkv, gate, b, a = net.fix_query_key_value_ordering(net.in_proj_qkvz(x), net.in_proj_ba(x))
    return torch.cat([part.flatten(2) for part in qkv], 2), gate, b, a


def _recur(net: Any, scan: Scan, *inputs: Tensor) -> Tensor:
    """Returns [tokens, value heads, head size]."""
    # One gather for all calls, as the backward pass of each would fill a tensor of the whole size.
    sizes = [len(call.inputs) for call in scan.calls]
    parts = (x.index_select(0, scan.inputs).split(sizes) for x in inputs)
    shape = net.num_v_heads, net.head_k_dim, net.head_v_dim
    states, outputs = {NO_TOKEN: inputs[0].new_zeros(shape, dtype=torch.float32)}, []
    for call, *own in zip(scan.calls, *parts, strict=True):
        # Always recomputed: the plain kernel would keep more than all the rest of the layer.
        output, *ends = checkpoint(
            partial(_advance, net, call),
            *own,
            *(states[place] for place in call.reads),
            use_reentrant=False,
            preserve_rng_state=False,
        )
        states.update(zip(call.writes, ends, strict=True))
        outputs.append(output)
    return torch.cat(outputs).index_select(0, scan.outputs)


def _advance(
    net: Any, call: Call, qkv: Tensor, decay: Tensor, beta: Tensor, *states: Tensor
) -> tuple[Tensor, ...]:
    """Returns a call's outputs [tokens, value heads, head size], and each state that it writes."""
    rows, window = len(call.initial), net.conv_kernel_size - 1

    def padded(x: Tensor) -> Tensor:
        """With zeros, at which a state neither decays nor learns."""
        zeros = x.new_zeros(rows * (window + call.width), x.shape[1])
        return zeros.index_copy_(0, call.inputs, x).unflatten(0, (rows, -1))

    convolved = conv1d(padded(qkv).mT, net.conv1d.weight, net.conv1d.bias, groups=net.conv_dim)
    q, k, v = ACT2FN[net.activation](convolved).mT.split(
        [net.key_dim, net.key_dim, net.value_dim], 2
    )
    copies = net.num_v_heads // net.num_k_heads
    q, k = (x.unflatten(2, (net.num_k_heads, -1)).repeat_interleave(copies, 2) for x in (q, k))
    output, final = _kernel(net)(
        q,
        k,
        v.unflatten(2, (net.num_v_heads, -1)),
        g=padded(decay)[:, window:],
        beta=padded(beta)[:, window:],
        initial_state=torch.stack(states).index_select(0, call.initial),
        output_final_state=bool(call.writes),
        use_qk_l2norm_in_kernel=True,
    )
    ends = final.index_select(0, call.final).unbind() if call.writes else ()
    return output.flatten(0, 1).index_select(0, call.outputs), *ends


def _kernel(net: Any) -> Any:
    """transformers 5.5 keeps its choice in the layer. Later, this function itself chooses."""
    module: Any = inspect.getmodule(type(net))
    return getattr(net, "chunk_gated_delta_rule", None) or module.torch_chunk_gated_delta_rule
