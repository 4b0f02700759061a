"""From a config and a layout to a dry run, and from its reports to a footprint."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from agentic_rl.algorithms.critic import ClippedValueLoss
from agentic_rl.algorithms.losses import Clipped, Divergence, PolicyLoss
from agentic_rl.app.model_inputs import ModelInputs, model_dtype
from agentic_rl.app.plan.footprint import Footprint, Hardware, process_bytes, sampler_bytes
from agentic_rl.app.setup import sampler_settings, trainer_settings
from agentic_rl.cluster.layout import SAMPLER, Layout
from agentic_rl.config.schema import Config
from agentic_rl.core.model import POLICY, Loss
from agentic_rl.core.parallelism import Parallelism
from agentic_rl.models.architecture import head_size
from agentic_rl.models.config import ModelSpec
from agentic_rl.models.registry import can_branch
from agentic_rl.samplers.backend import SamplerMemory
from agentic_rl.trainers.budget import BUSIEST_EXPERTS
from agentic_rl.trainers.config import TRAINERS
from agentic_rl.trainers.dry_run.job import DryJob, RankReport, as_batch, groups_of
from agentic_rl.trainers.dry_run.process import dry_run
from agentic_rl.trainers.flops import parameter_shapes

_LARGE_MICRO_BATCH = 2**17  # tokens


@dataclass(frozen=True)
class Estimator:
    """For configs that differ only in their layouts."""

    model: ModelInputs
    models: dict[str, ModelSpec]
    hardware: Hardware
    episode_tokens: int
    stops_when_full: bool = False  # with torch.OutOfMemoryError
    _reports: dict[tuple[Parallelism, int], list[RankReport]] = field(
        default_factory=dict, init=False
    )

    def footprint(self, config: Config, layout: Layout) -> Footprint:
        key = layout.trainer, self.room_bytes(config, layout)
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
        model, width, token = self.model.architecture, settings.dtype.itemsize, 0
        if can_branch(model):  # with more devices than key-value heads, each has a copy of one
            heads = max(1, model.num_key_value_heads // layout.sampler.tensor)
            token = 2 * model.num_hidden_layers * heads * head_size(model) * width
        dense, experts = self._parameters  # every engine of a replica has all of the first
        weights = (dense / layout.sampler.tensor + experts / layout.replica_size) * width
        most = config.episodes_per_step * self.episode_tokens / layout.engines
        return settings.backend.memory(weights, token, self.hardware.device_bytes, most)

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
        if TRAINERS[config.trainer.backend].uses_fsdp:
            return 0
        (dense, experts), width = self._parameters, model_dtype(config, layout.device).itemsize
        held = (dense / split.tensor + experts / split.expert) / split.pipeline
        adam = (dense + experts) / split.ranks * (8 if width == 4 else 12)
        inputs = model.num_hidden_layers * model.hidden_size * self.episode_tokens * width
        return held * (width + 4) + adam + inputs / (split.tensor * split.context)

    @cached_property
    def _parameters(self) -> tuple[int, int]:
        """Outside the experts, and in them."""
        sizes = {n: math.prod(shape) for n, shape in parameter_shapes(self.model.folder).items()}
        experts = sum(size for name, size in sizes.items() if ".experts." in name)
        return sum(sizes.values()) - experts, experts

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
