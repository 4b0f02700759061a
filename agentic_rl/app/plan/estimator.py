"""From a config and a layout to a dry run, and from its reports to a footprint."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from agentic_rl.algorithms.critic import ClippedValueLoss
from agentic_rl.algorithms.losses import Clipped, Divergence, PolicyLoss
from agentic_rl.app.inputs import ModelInputs
from agentic_rl.app.plan.footprint import (
    Footprint,
    SamplerMemory,
    process_bytes,
    sampler_bytes,
    sampler_memory,
)
from agentic_rl.app.plan.hardware import Hardware
from agentic_rl.app.settings import model_dtype, trainer_settings
from agentic_rl.cluster.layout import Layout
from agentic_rl.config.schema import Config
from agentic_rl.core.parallelism import Parallelism
from agentic_rl.trainers.budget import BUSIEST_EXPERTS
from agentic_rl.trainers.dry_run.job import DryJob, RankReport, as_batch, groups_of
from agentic_rl.trainers.dry_run.process import dry_run
from agentic_rl.trainers.flops import parameter_shapes

_LARGE_MICRO_BATCH = 2**17  # tokens


@dataclass(frozen=True)
class Estimator:
    """For configs that differ only in their layouts."""

    model: ModelInputs
    teachers: dict[str, Path]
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
        model, size = self.model.architecture, self.hardware.device_bytes
        parameters = sum(self._parameters)
        return sampler_memory(config, layout, model, parameters, size, self.episode_tokens)

    def room_bytes(self, config: Config, layout: Layout) -> int:
        """What a trainer rank's tensors may take while it trains."""
        idle, room = process_bytes(layout.device), float(self.hardware.device_bytes)
        sampler = idle + sampler_bytes(self.sampler(config, layout), layout, "train")
        if self.hardware.is_one_memory:
            room = (room - len(layout.sampler_devices) * sampler) / layout.trainer.ranks
        elif not layout.disaggregated:
            room -= sampler
        return int(room - idle)

    def least_bytes(self, config: Config, layout: Layout) -> float:
        """A lower bound for the fullest rank, which spares a hopeless layout its dry run."""
        split, model = layout.trainer, self.model.architecture
        if config.trainer.backend != "megatron":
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
        settings = replace(trainer_settings(config, layout), teachers=self.teachers)
        if layout.disaggregated:  # such a run never offloads
            settings = replace(settings, offload=False)
        distils = any(stage.algorithm.loss == "jsd" for stage in config.stage_configs())
        critic = {"critic": ClippedValueLoss()} if settings.with_critic else {}
        shapes = self._groups(config, layout.trainer) + self._forks(layout.trainer)
        return DryJob(
            folder=self.model.folder,
            settings=settings,
            batch=as_batch(groups_of(shapes), with_teacher=distils),
            losses={"policy": PolicyLoss(Divergence() if distils else Clipped()), **critic},
            room_bytes=self.room_bytes(config, layout),
            bucket_bytes=int(config.cluster.sync_bucket_mib * 2**20),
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
