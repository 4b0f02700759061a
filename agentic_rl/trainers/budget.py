"""How many tokens a micro-batch may have, from the memory that a device has free."""

from pathlib import Path

from transformers import PreTrainedConfig

from agentic_rl.batching.micro_batches import Sizing
from agentic_rl.trainers.flops import read_cost
from agentic_rl.trainers.head import working_bytes
from agentic_rl.trainers.settings import Backend, ComputeSettings
from agentic_rl.weights.architecture import (
    can_branch,
    expert_count,
    head_size,
    read_config,
    reshapes_logits,
)

_USABLE_SHARE = 0.85  # the rest is for fragments, workspaces and the collectives' buffers
# Larger micro-batches are no faster.
_CPU_BUDGET, _ACCELERATOR_BUDGET = 2048, 16384
_BUSIEST_EXPERTS = 1.5  # the tokens that one rank's experts may get, over the mean


def measure_sizing(
    folder: Path, settings: ComputeSettings, backend: Backend, *, critic: bool
) -> Sizing:
    """Call it when all the models are on the device, and the samplers have left it."""
    whole, device, layout = read_config(folder), settings.device, settings.parallelism
    config = whole.get_text_config()
    free = device.free_bytes() // (1 if device.is_accelerator else layout.ranks)
    room = _USABLE_SHARE * free - _fixed_bytes(config, settings, backend)
    capacity, recomputed_capacity = (
        _rounded_down(room / bytes_per_token(config, settings, backend, recompute=recompute))
        for recompute in (False, True)
    )
    usual = _ACCELERATOR_BUDGET if device.is_accelerator else _CPU_BUDGET
    return Sizing(
        parallelism=layout,
        cost=read_cost(folder, critic=critic),
        min_shared=settings.min_shared_tokens if can_branch(whole) else None,
        is_padded=not can_branch(whole),
        is_in_lockstep=backend == "hf" or layout.expert > 1,
        budget=settings.micro_batch_tokens or usual * layout.context,
        is_users_budget=bool(settings.micro_batch_tokens),
        capacity=capacity,
        recomputed_capacity=max(capacity, recomputed_capacity),
        recompute=settings.recompute,
    )


def bytes_per_token(
    config: PreTrainedConfig, settings: ComputeSettings, backend: Backend, *, recompute: bool
) -> float:
    """At the peak of a training pass, on one rank, for each token of the whole micro-batch.

    A pipeline does not lower it: its first stage holds a micro-batch for every stage.
    """
    layout = settings.parallelism
    stream = config.hidden_size / (layout.tensor if layout.sequence else 1)
    layer = _kept_by_a_layer(config, settings, backend, stream)
    rounds = layout.virtual_pipeline
    layers = config.num_hidden_layers * (1 + (rounds > 1) / rounds)
    # The layer whose backward pass is running also holds gradients, and whole gathered inputs.
    values = layers * (stream if recompute else layer) + (1 + recompute) * layer
    values += 4 * config.hidden_size
    logits = 16 * config.vocab_size if reshapes_logits(config) else 0  # four copies in float32
    return (values * settings.dtype.itemsize + logits) / layout.context


def _kept_by_a_layer(
    config: PreTrainedConfig, settings: ComputeSettings, backend: Backend, stream: float
) -> float:
    """The values that autograd keeps for a token. `stream` is a rank's part of a hidden state."""
    hidden, layout = config.hidden_size, settings.parallelism
    heads = getattr(config, "num_attention_heads", None)
    size = head_size(config) if heads else hidden
    queries, keys = size * (heads or 1), size * (getattr(config, "num_key_value_heads", heads) or 1)
    # Megatron's layers derive the results of norms and of SwiGLU again; transformers' keep them.
    norm, gated = (1, 2) if backend == "megatron" else (4, 4)
    attention = 2 * (queries + keys)
    if config.model_type.startswith("qwen3"):  # which normalises queries and keys
        attention += norm * (queries + 2 * keys)
    width = getattr(config, "intermediate_size", None) or 4 * hidden
    feed_forward: float = gated * width
    if expert_count(config):
        expert = 2 * hidden + (gated + 1) * getattr(config, "moe_intermediate_size", width)
        busiest = _BUSIEST_EXPERTS if layout.expert > 1 else 1
        feed_forward = busiest * getattr(config, "num_experts_per_tok", 1) * expert
    rotary = 4 * size
    return 2 * norm * stream + (attention + feed_forward) / layout.tensor + rotary


def _fixed_bytes(config: PreTrainedConfig, settings: ComputeSettings, backend: Backend) -> float:
    """What a pass of any length needs: the head's chunks, and gradients as they are made."""
    table = config.vocab_size * config.hidden_size / settings.parallelism.tensor
    tables = 2 * table * settings.dtype.itemsize
    if backend == "hf":  # FSDP gathers embedding and head, and reduces their gradients in float32
        tables = 2 * tables + 2 * table * 4
    return tables + working_bytes(is_cpu=not settings.device.is_accelerator)


def _rounded_down(tokens: float) -> int:
    """To three binary digits, so that a little more or less free memory changes no micro-batch."""
    whole = max(1, int(tokens))
    dropped = max(0, whole.bit_length() - 3)
    return whole >> dropped << dropped
