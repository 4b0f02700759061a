"""How much memory each phase of a step takes on its fullest device."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from transformers import PreTrainedConfig

from agentic_rl.cli.settings import trainer_settings
from agentic_rl.cluster.layout import Layout
from agentic_rl.config.schema import Config
from agentic_rl.core.episode import Episode
from agentic_rl.core.parallelism import Parallelism
from agentic_rl.samplers.settings import EMBEDDED_CACHE_SHARE
from agentic_rl.trainers.budget import bytes_per_token
from agentic_rl.trainers.settings import TrainerSettings
from agentic_rl.weights.architecture import head_size
from agentic_rl.weights.shapes import hf_shapes

# A process before it has a model: measured on a CPU, and a guess for an accelerator's context.
_CPU_PROCESS_BYTES, _ACCELERATOR_PROCESS_BYTES = 0.6 * 2**30, 1.5 * 2**30


@dataclass(frozen=True)
class Workload:
    """In tokens, if every task is like the longest that was tried and no reply ends early."""

    row: int
    step: int  # with a group's first prompt counted once

    @classmethod
    def of(cls, trials: list[Episode], config: Config, context_tokens: int) -> "Workload":
        rollout = config.rollout

        def length(episode: Episode) -> int:
            most = 0 if episode.is_given else rollout.max_new_tokens
            return sum(len(t.context_ids) + max(most, len(t.sampled_ids)) for t in episode.turns)

        longest = max(trials, key=length)
        row, prompt = min(length(longest), context_tokens), len(longest.turns[0].context_ids)
        return cls(row, rollout.tasks_per_step * (prompt + rollout.group_size * (row - prompt)))


@dataclass(frozen=True)
class Phase:
    name: str
    trainer: float
    sampler: float


def estimate(
    config: Config,
    model: PreTrainedConfig,
    layout: Layout,
    work: Workload,
    device_bytes: int,
    teachers: Sequence[PreTrainedConfig] = (),
) -> list[Phase]:
    settings = trainer_settings(config, layout)
    width = settings.compute.dtype.itemsize
    idle = _ACCELERATOR_PROCESS_BYTES if layout.device.is_accelerator else _CPU_PROCESS_BYTES
    policy, state = _trainer_state(model, settings)
    state += sum(_trainer_state(teacher, settings)[0] for teacher in teachers)
    passes = _passes(model, settings, work, device_bytes)
    # A CPU's trainer keeps what it has freed, for the next step.
    resting = state if layout.device.is_accelerator else state + passes
    offloads = settings.offload and layout.device.is_accelerator and not layout.disaggregated
    weights = sum(map(math.prod, hf_shapes(model).values())) * width / layout.replica_size
    awake = _awake_sampler(config, model, layout, work, device_bytes, weights, width)
    asleep = 0 if config.rollout.backend == "vllm" else weights
    bucket = max(config.cluster.sync_bucket_mib * 2**20, _table(model) * width)
    phases = [
        ("rollout", 0 if offloads else resting, awake),
        ("train", state + passes, awake if layout.disaggregated else asleep),
        (
            "sync",
            (policy if offloads else resting) + bucket,
            awake if layout.disaggregated else weights,
        ),
    ]
    return [Phase(name, idle + trainer, idle + sampler) for name, trainer, sampler in phases]


def _trainer_state(model: PreTrainedConfig, settings: TrainerSettings) -> tuple[float, float]:
    """The policy's weights alone, and every role's weights, gradients and Adam."""
    split, width = settings.compute.parallelism, settings.compute.dtype.itemsize
    dense, experts = _parameters_of_a_rank(model, split)
    weights, gradients = (dense + experts) * width, (dense + experts) * 4
    expert_copies = split.tensor * split.data / split.expert
    # Two moments, and master weights unless the model's own are float32.
    adam = (dense / split.data + experts / expert_copies) * (8 if width == 4 else 12)
    trained = (1 + settings.with_critic) * (weights + gradients + adam)
    return weights, trained + settings.with_reference * weights


def _parameters_of_a_rank(model: PreTrainedConfig, split: Parallelism) -> tuple[float, float]:
    sizes = {name: math.prod(shape) for name, shape in hf_shapes(model).items()}
    experts = sum(size for name, size in sizes.items() if ".experts." in name)
    layers = sum(size for name, size in sizes.items() if ".layers." in name) - experts
    tables = 1 if model.tie_word_embeddings or split.pipeline > 1 else 2
    dense = (layers / split.pipeline + tables * _table(model)) / split.tensor
    return dense, experts / split.pipeline / split.expert


def _passes(
    model: PreTrainedConfig, settings: TrainerSettings, work: Workload, device_bytes: int
) -> float:
    """A micro-batch's activations, and the head's and embedding's gradients as they are made."""
    compute = settings.compute
    budget = compute.micro_batch_tokens or 2048
    tokens = max(work.row, min(budget, work.step / compute.parallelism.data))
    tables = 2 * _table(model) * compute.dtype.itemsize / compute.parallelism.tensor
    return (
        tokens * bytes_per_token(model, compute, "megatron", recompute=bool(compute.recompute))
        + tables
    )


def _awake_sampler(
    config: Config,
    model: PreTrainedConfig,
    layout: Layout,
    work: Workload,
    device_bytes: int,
    weights: float,
    width: int,
) -> float:
    token = 2 * model.num_hidden_layers * model.num_key_value_heads * head_size(model) * width
    if layout.device.is_accelerator and config.rollout.backend == "vllm":
        least = weights + work.row * token / layout.replica_size
        return max(least, config.rollout.memory_fraction * device_bytes)
    cache = EMBEDDED_CACHE_SHARE * device_bytes
    if not layout.device.is_accelerator:  # where only the pages that are written count
        cache = min(cache, work.step * token / layout.replicas / layout.replica_size)
    return weights + cache


def _table(model: PreTrainedConfig) -> int:
    return model.vocab_size * model.hidden_size
