"""From a config and a layout to a dry run, and from its reports to a footprint."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from agentic_rl.algorithms.critic import ClippedValueLoss
from agentic_rl.algorithms.losses import Clipped, Divergence, PolicyLoss
from agentic_rl.app.model_inputs import ModelInputs, model_dtype
from agentic_rl.app.plan.footprint import (
    Footprint,
    Hardware,
    node_host_bytes,
    process_bytes,
    sampler_bytes,
)
from agentic_rl.app.setup import sampler_settings, trainer_settings
from agentic_rl.cluster.layout import SAMPLER, Layout
from agentic_rl.config.schema import Config
from agentic_rl.core.episode import POLICY
from agentic_rl.core.model import Loss
from agentic_rl.core.parallelism import Parallelism
from agentic_rl.models.architecture import head_size
from agentic_rl.models.config import ModelSpec
from agentic_rl.models.registry import can_branch, family_of
from agentic_rl.models.stages import layers_by_stage
from agentic_rl.samplers.backend import SamplerMemory
from agentic_rl.samplers.config import SAMPLERS
from agentic_rl.trainers.budget import BUSIEST_EXPERTS, fitting_tokens
from agentic_rl.trainers.config import TRAINERS
from agentic_rl.trainers.dry_run.job import DryJob, RankReport, as_batch, groups_of
from agentic_rl.trainers.dry_run.process import dry_run
from agentic_rl.trainers.flops import parameter_shapes

_LARGE_MICRO_BATCH = 2**17  # tokens
_FULL_ADAM = 12  # bytes of a parameter and its two moments, in float32


@dataclass(frozen=True)
class Estimator:
    """Estimates the memory of configs that differ only in their layouts."""

    model: ModelInputs
    models: dict[str, ModelSpec]
    hardware: Hardware
    episode_tokens: int
    stops_when_full: bool = False  # with torch.OutOfMemoryError
    _reports: dict[tuple[Parallelism, int, bool], list[RankReport]] = field(
        default_factory=dict, init=False
    )

    def footprint(self, config: Config, layout: Layout) -> Footprint:
        key = layout.trainer, self.room_bytes(config, layout), config.trainer.adam_on_host
        if key not in self._reports:
            self._reports[key] = dry_run(self._job(config, layout))
        sampler = self.sampler(config, layout)
        stages, groups = self._reports[key], self._groups(config, layout.trainer)
        repeated = max(stage.computed_tokens - stage.forest_tokens for stage in stages)
        repetition = 1 + repeated / sum(prompt + size * reply for size, prompt, reply in groups)
        return Footprint(layout, self.hardware, self.episode_tokens, stages, sampler, repetition)

    def sampler(self, config: Config, layout: Layout) -> SamplerMemory:
        settings = sampler_settings(config, self.model, layout.device, sleeps=layout.takes_turns)
        settings = replace(settings, context_tokens=self.episode_tokens)
        width, tensor = settings.dtype.itemsize, layout.sampler.tensor
        dense, experts = self._parameters  # every engine of a replica has all of the first
        weights = (dense / tensor + experts / layout.replica_size) * width
        weights += self._latent_parameters * (1 - 1 / tensor) * width
        token = self._cached_values(config, layout) * width
        most = config.episodes_per_step * self.episode_tokens / layout.engines
        return settings.backend.memory(weights, token, self.hardware.device_bytes, most)

    def _cached_values(self, config: Config, layout: Layout) -> int:
        """For a token, on each device. 0 if the model's layers are not ours to know."""
        if not can_branch(model := self.model.architecture):
            return 0
        # With more devices than key-value heads, each has a copy of one.
        values = 2 * max(1, model.num_key_value_heads // layout.sampler.tensor) * head_size(model)
        # A sampler that runs transformers' own layers caches what they make of the latents.
        has_own_layers = not SAMPLERS[config.rollout.backend].has_names_as_in_memory
        if (
            has_own_layers
            and layout.device.is_accelerator
            and family_of(model).has_latent_attention
        ):
            values = model.kv_lora_rank + model.qk_rope_head_dim
        return int(model.num_hidden_layers * values)

    def room_bytes(self, config: Config, layout: Layout) -> int:
        """What a trainer rank's tensors may take while it trains."""
        idle, room = process_bytes(layout.device), float(self.hardware.device_bytes)
        sampler = idle + sampler_bytes(self.sampler(config, layout), layout, "train")
        if self.hardware.is_one_memory:
            room = (room - layout.roles[SAMPLER].parallelism.ranks * sampler) / layout.trainer.ranks
        elif layout.takes_turns:
            room -= sampler
        return int(room - idle)

    def least_bytes(self, config: Config, layout: Layout) -> float:
        """A lower bound for the fullest rank, which spares a hopeless layout its dry run."""
        split, model = layout.trainer, self.model.architecture
        if not TRAINERS[config.trainer.backend].has_own_layers:
            return 0
        width = model_dtype(config, layout.device).itemsize
        layer_input = (
            model.hidden_size * self.episode_tokens * width / (split.tensor * split.context)
        )
        held = layers_by_stage(model.num_hidden_layers, split)
        return max(
            state + len(held[stage]) * (split.pipeline - stage) * layer_input
            for stage, state in enumerate(self._state_bytes(config, layout))
        )

    def least_repetition(self, config: Config, layout: Layout) -> float:
        """A lower bound for `Footprint.repetition`, if micro-batches took all the free memory."""
        if not TRAINERS[config.trainer.backend].has_own_layers:
            return 1
        free = self.room_bytes(config, layout) - max(self._state_bytes(config, layout))
        settings = trainer_settings(config, self.model, layout, self.models)
        fitting = fitting_tokens(self.model.folder, settings, free, recompute=True)
        size, prompt, reply = self._groups(config, layout.trainer)[0]
        asked = 0 if (key := config.trainer.micro_batch_tokens) == "auto" else key
        rows = (max(fitting, asked, 9 / 8 * (prompt + reply)) - prompt) / max(1, reply - 1)
        return 1 + (math.ceil(size / int(min(rows, size))) - 1) * prompt / (prompt + size * reply)

    def least_host_bytes(self, config: Config, layout: Layout) -> float:
        """A lower bound for `Footprint.host_bytes` in a rollout, from the policy's state."""
        keys, rank = config.trainer, 0.0
        if TRAINERS[keys.backend].has_own_layers and not keys.lora_rank:
            offloads = trainer_settings(config, self.model, layout, self.models).offloads
            width = model_dtype(config, layout.device).itemsize
            adam = _FULL_ADAM if keys.adam_on_host else offloads * _adam_bytes(width)
            shares = self._shares(layout.trainer)
            rank = max(held * width * offloads + owned * adam for held, owned in shares)
        return node_host_bytes(self.hardware, layout, rank, self.sampler(config, layout))

    def _state_bytes(self, config: Config, layout: Layout) -> list[float]:
        """The policy's weights, gradients and Adam, on a rank of each pipeline stage."""
        width = model_dtype(config, layout.device).itemsize
        gradient, adam = 4, 0 if config.trainer.adam_on_host else _adam_bytes(width)
        if config.trainer.lora_rank:  # the adapters are left out, as these are lower bounds
            gradient = adam = 0
        shares = self._shares(layout.trainer)
        return [held * (width + gradient) + owned * adam for held, owned in shares]

    def _shares(self, split: Parallelism) -> Iterator[tuple[float, float]]:
        """The parameters that a rank of each stage holds, and those whose Adam state it owns."""
        model, sizes = self.model.architecture, self._sizes
        for stage, layers in enumerate(layers_by_stage(model.num_hidden_layers, split)):
            dense, experts = (sum(sizes[n, kind] for n in layers) for kind in (False, True))
            tables = (stage == 0) + (stage == split.pipeline - 1)
            tables = min(tables, 1 if model.tie_word_embeddings else 2)
            dense += tables * model.vocab_size * model.hidden_size
            held = dense / split.tensor + experts / split.expert
            yield held, (dense + experts) * split.pipeline / split.ranks

    @cached_property
    def _sizes(self) -> Counter[tuple[int | None, bool]]:
        """The parameters, by their layer and by whether they are routed experts'."""
        sizes: Counter[tuple[int | None, bool]] = Counter()
        for name, shape in parameter_shapes(self.model.folder).items():
            layer = re.search(r"\.layers\.(\d+)\.", name)
            sizes[int(layer[1]) if layer else None, ".experts." in name] += math.prod(shape)
        return sizes

    @cached_property
    def _parameters(self) -> tuple[int, int]:
        """Outside the experts, and in them."""
        experts = sum(size for (_, is_expert), size in self._sizes.items() if is_expert)
        return self._sizes.total() - experts, experts

    @cached_property
    def _latent_parameters(self) -> int:
        """Those that make latent attention's latents, which tensor parallelism does not split."""
        shapes = parameter_shapes(self.model.folder)
        return sum(math.prod(shape) for name, shape in shapes.items() if "_a_proj" in name)

    def _job(self, config: Config, layout: Layout) -> DryJob:
        distils = any(stage.algorithm.loss == "jsd" for stage in config.stage_configs())
        policy_loss = PolicyLoss(Divergence() if distils else Clipped())
        losses: dict[str, Loss[Any]] = {
            role: ClippedValueLoss() if spec.is_critic else PolicyLoss()
            for role, spec in self.models.items()
            if spec.trains
        }
        shapes = self._groups(config, layout.trainer) + self._forks(layout.trainer)
        return DryJob(
            folder=self.model.folder,
            settings=trainer_settings(config, self.model, layout, self.models),
            batch=as_batch(groups_of(shapes), with_teacher=distils),
            losses=losses | {POLICY: policy_loss},
            room_bytes=self.room_bytes(config, layout),
            bucket_bytes=config.cluster.bucket_bytes,
            expert_load=BUSIEST_EXPERTS,
            is_sample=True,
            stops_when_full=self.stops_when_full,
        )

    def _groups(self, config: Config, split: Parallelism) -> list[tuple[int, int, int]]:
        """The shapes of one data-parallel rank's, if every episode is as long as it may be."""
        tokens, tasks = max(2, self.episode_tokens), config.rollout.tasks_per_step
        size = max(1, config.episodes_per_step // tasks)
        reply = min(config.rollout.reply_tokens, tokens // 2)
        least = 2 * split.pipeline  # which fill a pipeline
        enough = least * _LARGE_MICRO_BATCH // (tokens + (size - 1) * reply)
        count = max(least, min(enough, math.ceil(tasks / split.data)))
        return [(size, tokens - reply, reply)] * count

    def _forks(self, split: Parallelism) -> list[tuple[int, int, int]]:
        """However short memory is, a micro-batch may outgrow its longest row by an eighth."""
        reply = self.episode_tokens // 8
        return [(2, self.episode_tokens - reply, reply)] * (2 * split.pipeline if reply else 0)


def _adam_bytes(width: int) -> int:
    """Returns Adam's bytes for each parameter. Weights in float32 need no second copy."""
    return _FULL_ADAM - 4 * (width == 4)
