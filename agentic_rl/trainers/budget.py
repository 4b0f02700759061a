"""How many tokens a micro-batch may have, from the memory that a device has free."""

import math
from pathlib import Path
from typing import NamedTuple

from transformers import PreTrainedConfig

from agentic_rl.batching.micro_batches import Sizing
from agentic_rl.core.parallelism import Parallelism
from agentic_rl.models.architecture import (
    expert_count,
    feed_forward_width,
    head_size,
    read_config,
    reshapes_logits,
)
from agentic_rl.models.delta_net import CALL_TOKENS, CHUNK, has_delta_net, kernel_bytes
from agentic_rl.models.registry import can_branch, family_of, trains_on_forest
from agentic_rl.models.stages import layers_by_stage
from agentic_rl.trainers.backend import TrainerSettings
from agentic_rl.trainers.flops import parameter_shapes, read_cost
from agentic_rl.trainers.head import working_bytes

_USABLE_SHARE = 0.85  # the rest is for fragments, workspaces and the collectives' buffers
# Larger micro-batches are no faster.
_CPU_BUDGET, _ACCELERATOR_BUDGET = 1536, 16384
BUSIEST_EXPERTS = 1.5  # the tokens that one rank's experts may get, over the mean
_BYTES_PER_LOGIT = 34  # of a model that computes them whole, with their copies and gradients
# Other families' layers are not ours to know, and gain nothing from large micro-batches. So they
# are taken to keep this many times as much, and every attention score in several copies.
_UNKNOWN_LAYERS, _BYTES_PER_SCORE = 3, 12


class Peak(NamedTuple):
    """The bytes that one rank needs at one moment of a training pass, beside the models' state."""

    fixed: float
    per_token: float  # of the whole micro-batch
    per_pair: float = 0  # of a query and a key, if the micro-batch is one row

    def bytes_at(self, tokens: float) -> float:
        return self.fixed + tokens * (self.per_token + tokens * self.per_pair)

    def tokens_within(self, room: float) -> float:
        left = max(0, room - self.fixed)
        return 2 * left / (self.per_token + math.sqrt(self.per_token**2 + 4 * self.per_pair * left))


def measure_sizing(folder: Path, settings: TrainerSettings, *, critic: bool) -> Sizing:
    """Measures what fits. Call it with all the models on the device, and the samplers off it."""
    whole, device, layout = read_config(folder), settings.device, settings.parallelism
    free = device.free_bytes() // (1 if device.is_accelerator else layout.ranks)

    capacity, recomputed_capacity = (
        fitting_tokens(folder, settings, free, recompute=recompute) for recompute in (False, True)
    )
    usual = (_ACCELERATOR_BUDGET if device.is_accelerator else _CPU_BUDGET) * layout.context
    keys, branches = settings.config, trains_on_forest(whole)
    return Sizing(
        parallelism=layout,
        cost=read_cost(folder, critic=critic),
        min_shared=settings.min_shared_tokens if branches else None,
        is_padded=not branches,
        is_in_lockstep=settings.backend.uses_fsdp or layout.expert > 1,
        budget=usual if keys.micro_batch_tokens == "auto" else keys.micro_batch_tokens,
        is_users_budget=keys.micro_batch_tokens != "auto",
        capacity=capacity,
        recomputed_capacity=max(capacity, recomputed_capacity),
        recompute=None if keys.recompute == "auto" else keys.recompute,
    )


def fitting_tokens(folder: Path, settings: TrainerSettings, free: float, *, recompute: bool) -> int:
    peaks = peaks_of_a_pass(folder, settings, recompute=recompute)
    return _rounded_down(min(peak.tokens_within(_USABLE_SHARE * free) for peak in peaks))


def peaks_of_a_pass(folder: Path, settings: TrainerSettings, *, recompute: bool) -> list[Peak]:
    """The memory's peaks in the backward pass: of the head, the last layer and the embedding.

    A pipeline does not lower them: its first stage holds a micro-batch for every stage.
    """
    whole, layout = read_config(folder), settings.parallelism
    config, scores = whole.get_text_config(), 0
    hidden, width, rounds = config.hidden_size, settings.dtype.itemsize, layout.virtual_pipeline
    stream = hidden / (layout.tensor if layout.sequence else 1)
    layer, backward = _values_of_a_layer(config, settings, stream)
    if not trains_on_forest(whole):
        layer, backward = _UNKNOWN_LAYERS * layer, _UNKNOWN_LAYERS * backward
        scores = _BYTES_PER_SCORE * getattr(config, "num_attention_heads", 0)
    layers = _layers_in_flight(config.num_hidden_layers, layout)
    in_transit = 2 * rounds * (layout.pipeline - 1) * stream
    kept = (layers * (stream if recompute else layer) + in_transit) * width
    kept_scores = 0 if recompute else layers * scores
    fsdp = _fsdp_bytes(folder, config, settings) if settings.backend.uses_fsdp else (0.0, 0.0, 0.0)
    held, of_a_layer, at_the_end = fsdp
    table_gradient = config.vocab_size * hidden / layout.tensor * width
    if settings.config.lora_rank and settings.backend.has_own_layers:
        matrices, narrow = _values_of_adapters(config, settings)
        live = 1 if recompute else layers
        table_gradient, kept = 0, kept + live * narrow * width
        held += live * matrices * width
    elif settings.backend.has_own_layers:  # the gradient of the experts' first matrices, stacked
        experts = expert_count(config) / layout.expert
        of_a_layer += experts * 2 * feed_forward_width(config) * hidden * width
    if has_delta_net(whole):
        sizes = config.linear_key_head_dim, config.linear_value_head_dim
        of_a_layer += kernel_bytes(CALL_TOKENS, config.linear_num_value_heads, *sizes)
    chunks, logits = working_bytes(is_cpu=not settings.device.is_accelerator), 0
    if reshapes_logits(config):
        chunks, logits = 0, _BYTES_PER_LOGIT * config.vocab_size
    in_head, in_layer = 6 * hidden * width + logits, (recompute * layer + backward) * width
    held += table_gradient
    return [
        Peak(held + chunks, (kept + in_head) / layout.context, kept_scores),
        Peak(held + of_a_layer, (kept + in_layer) / layout.context, kept_scores + 2 * scores),
        Peak(at_the_end, hidden * width / layout.context),
    ]


def _layers_in_flight(layers: int, layout: Parallelism) -> float:
    """The most that any stage holds: its layers, times the micro-batches that wait there."""
    counts, rounds = list(map(len, layers_by_stage(layers, layout))), layout.virtual_pipeline
    if rounds > 1:
        return max(counts) * layout.pipeline * (1 + 1 / rounds)
    return max(count * (layout.pipeline - stage) for stage, count in enumerate(counts))


def _values_of_a_layer(
    config: PreTrainedConfig, settings: TrainerSettings, stream: float
) -> tuple[float, float]:
    """For a token: the values that autograd keeps, and those that the backward pass adds.

    `stream` is a rank's part of a hidden state. The factors were fitted to dry runs.
    """
    hidden, layout = config.hidden_size, settings.parallelism
    is_ours = settings.backend.has_own_layers
    heads = getattr(config, "num_attention_heads", None)
    size = head_size(config) if heads else hidden
    key_heads = max(getattr(config, "num_key_value_heads", heads) or 1, layout.tensor)
    queries, keys = size * (heads or 1), size * key_heads
    # Our own layers derive the results of norms and of SwiGLU again; transformers' keep them.
    norm, gated = (1, 2) if is_ours else (4, 4)
    attention = 2 * (queries + keys)
    if not can_branch(config) or family_of(config).has_qk_norm:  # any other model may have one
        attention += norm * (queries + keys) + (0 if is_ours else keys)
    if latent := getattr(config, "kv_lora_rank", None):  # and the output without its padding
        attention += 2 * (latent + (config.q_lora_rank or 0)) + config.v_head_dim * (heads or 1)
    if layout.context > 1:  # the output before and after its exchange, and copies of key heads
        attention += queries + 2 * max(keys, size * layout.tensor * layout.context)
    if has_delta_net(config):  # the mean of both kinds of layer; attention has a gate
        recurrent = config.layer_types.count("linear_attention") / config.num_hidden_layers
        attention = (1 - recurrent) * (attention + 3 * queries)
        attention += recurrent * _delta_net_values(config)
    widest: float = getattr(config, "intermediate_size", None) or 4 * hidden
    feed_forward = gated * widest
    if chosen := getattr(config, "num_experts_per_tok", None):
        busiest = BUSIEST_EXPERTS if layout.expert > 1 else 1
        routes = busiest * chosen
        expert = hidden + 3 * getattr(config, "moe_intermediate_size", widest)
        feed_forward, widest = routes * expert * (1 if is_ours else 2) + hidden, routes * hidden
        feed_forward += gated * family_of(config).shared_width if can_branch(config) else 0
        if has_delta_net(config):  # a shared expert, whose output is gated
            feed_forward += gated * config.shared_expert_intermediate_size + hidden
    rotary = 0 if is_ours else 4 * size
    kept = 2 * norm * stream + (attention + feed_forward) / layout.tensor + rotary
    if is_ours:
        return kept, 4 * widest / layout.tensor + 3 * stream + 2 * hidden
    return kept, 2 * widest + 6 * hidden


def _values_of_adapters(config: PreTrainedConfig, settings: TrainerSettings) -> tuple[float, int]:
    """What autograd keeps for a layer's seven adapters: their matrices, and a token's values."""
    rank, family = settings.config.lora_rank or 0, family_of(config)
    heads = 4 * config.num_attention_heads + 6 * config.num_key_value_heads
    channels = family.shared_width if expert_count(config) else config.intermediate_size
    split = (heads * head_size(config) + 5 * channels) / settings.parallelism.tensor
    return rank * (7 * config.hidden_size + split), 7 * rank


def _delta_net_values(config: PreTrainedConfig) -> float:
    """For a token: the convolution's inputs, the gated norm's, and a float32 state each chunk."""
    keys = config.linear_num_key_heads * config.linear_key_head_dim
    values = config.linear_num_value_heads * config.linear_value_head_dim
    return 2 * keys + 11 * values + 2 * values * config.linear_key_head_dim / CHUNK


def _fsdp_bytes(
    folder: Path, config: PreTrainedConfig, settings: TrainerSettings
) -> tuple[float, float, float]:
    """What FSDP gathers for a whole pass and for a layer, and what it needs as the pass ends."""
    parameters = sum(map(math.prod, parameter_shapes(folder).values()))
    is_tied = getattr(config, "tie_word_embeddings", False)
    tables = config.vocab_size * config.hidden_size * (1 if is_tied else 2)
    layer, width = (parameters - tables) / config.num_hidden_layers, settings.dtype.itemsize
    if settings.config.lora_rank:
        return tables * width, 2 * layer * width, 0
    # The layer's weights and the next one's are gathered, and its gradient is whole. At the end,
    # the gradients of embedding and head are copied to float32, to be reduced.
    return tables * width, 3 * layer * width, tables * (width + 4)


def _rounded_down(tokens: float) -> int:
    """Keeps three binary digits, so that slightly different free memory changes no micro-batch."""
    whole = max(1, int(tokens))
    dropped = max(0, whole.bit_length() - 3)
    return whole >> dropped << dropped
