"""A run's config: every part's section, and the rules that span several of them."""

import math
from collections.abc import Iterator
from functools import cache
from operator import attrgetter, methodcaller
from pathlib import Path
from typing import Any, Literal

from pydantic import model_validator

from agentic_rl.agents.config import AgentConfig
from agentic_rl.agents.roles_config import RolesConfig, key_of
from agentic_rl.algorithms.config import CorrectionConfig, CriticConfig
from agentic_rl.cluster.config import ClusterConfig
from agentic_rl.config.permissions import SecurityConfig
from agentic_rl.core.section import Component, OnlyFor, Section
from agentic_rl.core.stages import StageSchedule
from agentic_rl.data.config import DataConfig
from agentic_rl.errors import UserError
from agentic_rl.gateway.config import GatewayConfig, ServeConfig
from agentic_rl.hubs.config import HubConfig
from agentic_rl.loop.config import GuardsConfig, RunConfig
from agentic_rl.methods.config import (
    AlgorithmConfig,
    CurriculumConfig,
    DistillationConfig,
    Method,
    StageConfig,
)
from agentic_rl.methods.registry import METHODS, MethodSections
from agentic_rl.models.config import ModelConfig, ModelSpec
from agentic_rl.report.trackers.tracking import TrackersConfig
from agentic_rl.reward_model.config import RewardModelConfig
from agentic_rl.samplers.config import SAMPLERS, RolloutConfig
from agentic_rl.services.pacing import ApiConfig
from agentic_rl.trainers.config import TRAINERS, TrainerConfig

REGISTRIES = {registry.key: registry for registry in (METHODS, SAMPLERS, TRAINERS)}


class _CommonSections(Section):
    model: ModelConfig
    data: DataConfig
    agent: AgentConfig
    hub: HubConfig
    roles: RolesConfig
    reward_model: RewardModelConfig
    gateway: GatewayConfig
    serve: ServeConfig
    api: ApiConfig
    algorithm: AlgorithmConfig
    distillation: DistillationConfig
    curriculum: CurriculumConfig
    critic: CriticConfig
    correction: CorrectionConfig
    rollout: RolloutConfig
    trainer: TrainerConfig
    cluster: ClusterConfig
    guards: GuardsConfig
    run: RunConfig
    trackers: TrackersConfig
    security: SecurityConfig


class Config(MethodSections, _CommonSections):
    @model_validator(mode="after")
    def _check_across_keys(self) -> "Config":
        if self.curriculum.stages and not (self.draws_tasks and self.method.trains_weights):
            raise ValueError(
                "curriculum.stages need tasks and weights to train, so they cannot go with "
                "`serve`, rollout.replay or a library"
            )
        if self.curriculum.stages and (found := list(self.conflicts())):
            raise ValueError("; ".join(found))
        for number, stage in enumerate(self.stage_configs()):
            try:
                found = [*stage.conflicts(), *stage.method.conflicts(stage)]
                if self.curriculum.stages and not stage.method.can_be_stage:
                    found.append(f"{stage.algorithm.name} cannot be a stage")
            except ValueError as error:  # from the method's `models`
                found = [f"{stage.algorithm.name} {error}"]
            if found:
                place = f"curriculum.stages[{number}]: " if self.curriculum.stages else ""
                raise ValueError(place + "; ".join(found))
        return self

    def conflicts(self) -> Iterator[str]:
        for _, section in self:
            yield from section.conflicts()
        if self.run.dir == self.model.mcore_weights:
            yield "run.dir must not be the folder of model.mcore_weights"
        if self.trainer.lora_rank and self.model.mcore_weights:
            yield (
                "an adapter names its base model, so trainer.lora_rank cannot go with "
                "model.mcore_weights; give model.path the folder that `agentic_rl convert` makes"
            )
        yield from self.hub.conflicts_with(self.agent.path, self.agent.setup, self.gateway.enabled)
        yield from self._run_conflicts()
        yield from self._role_conflicts()
        if self.reward_model.path:
            yield from self._reward_model_conflicts()
        for chooser, component in self.components().items():
            for key in self.keys_refused_by(chooser, component):
                able = REGISTRIES[chooser].names_of(methodcaller("uses", key))
                yield f"{key} needs {chooser}: {able}"

    def _run_conflicts(self) -> Iterator[str]:
        run = self.run
        if run.epochs and (self.curriculum.stages or self.rollout.replay):
            yield "run.epochs counts passes over data.train, so set run.steps for this run"
        if run.patience and not self.data.eval:
            yield "run.patience needs data.eval"
        if run.start_from and (self.rollout.replay or not self.method.trains_weights):
            yield "run.start_from cannot go with rollout.replay or a library; see model.path"

    def _role_conflicts(self) -> Iterator[str]:
        roles, cluster = self.roles, self.cluster
        if roles.listed and not self.agent.path:
            yield "roles are named by an agent, so they need an agent.path"
        if roles.listed and self.hub.name:
            yield "a hub's agent names no role, so hub.name cannot go with roles"
        if roles.local and (cluster.placement == "auto" or cluster.nodes.keys() - {"agents"}):
            yield (
                "cluster.placement: auto and cluster.nodes place only the policy's samplers, so "
                "neither goes with a local model in roles.models; cluster.nodes.agents does"
            )
        if roles.trained and (self.curriculum.stages or self.is_given):
            yield (
                f"{key_of(roles.trained[0])}.train needs one method that learns from the agent's "
                "episodes, so no curriculum.stages and no demonstrations"
            )
        for name in roles.local:
            own = self.of_model(name)
            for problem in (*own.rollout.conflicts(), *own.trainer.conflicts()):
                if problem not in (*self.rollout.conflicts(), *self.trainer.conflicts()):
                    yield f"{key_of(name)}: {problem}"

    def of_model(self, name: str) -> "Config":
        """Returns the config as if this one of `roles.models` were the run's only model."""
        own, rollout = self.roles.models[name], self.rollout
        values = {k: v for k, v in own.model_dump().items() if v is not None}

        def among(section: type[Section]) -> dict[str, Any]:
            return {key: value for key, value in values.items() if key in section.model_fields}

        shared = self.model.model_dump(include={"hub", "families", "dtype"})
        backend = "remote" if own.base_url else "auto" if rollout.is_remote else rollout.backend
        # A model that only samples need not be of a family that the run's trainer knows.
        trainer: dict[str, Any] = {} if own.train else {"backend": "hf", "adam_on_host": False}
        trainer |= {} if own.lr is None else {"lr": own.lr}
        sections = {
            "model": ModelConfig(**shared, **among(ModelConfig)),
            "rollout": rollout.model_copy(update=among(RolloutConfig) | {"backend": backend}),
            "trainer": self.trainer.model_copy(update=trainer),
            "roles": RolesConfig(),
            "reward_model": RewardModelConfig(),
        }
        return self.model_copy(update=sections)

    @property
    def calls_an_api(self) -> bool:
        return self.rollout.is_remote or self.roles.models.keys() != self.roles.local.keys()

    def _reward_model_conflicts(self) -> Iterator[str]:
        if not self.agent.path:
            yield "reward_model.path scores an agent's episodes, so it needs an agent.path"
        if not self.reward_model_replicas and self.cluster.placement != "colocated":
            yield "only colocated samplers all sleep, so reward_model.replicas must be above 0"
        if not self.reward_model_replicas and self.rollout.sleep_level == 2:
            yield "with a reward model on the samplers' devices, rollout.sleep_level must be 1"

    @property
    def reward_model_replicas(self) -> int:
        """The number of the reward model's replicas that have devices of their own."""
        keys, usual = self.reward_model, int(self.cluster.placement != "colocated")
        return 0 if not keys.path else usual if keys.replicas == "auto" else keys.replicas

    def components(self) -> dict[str, type[Component]]:
        """Returns the method and the back ends, by their keys. An `auto` is left out."""
        names = {key: attrgetter(key)(self) for key in REGISTRIES}
        return {
            key: REGISTRIES[key][name] for key, name in names.items() if name in REGISTRIES[key]
        }

    def keys_refused_by(self, chooser: str, component: type[Component]) -> list[str]:
        needing = marked(OnlyFor(chooser, is_refused=True))
        return [
            k for k in needing if attrgetter(k)(self) != defaults()[k] and not component.uses(k)
        ]

    @property
    def method(self) -> type[Method]:
        return METHODS[self.algorithm.name]

    @property
    def models(self) -> dict[str, ModelSpec]:
        """The models that all the stages need, by role."""
        models: dict[str, ModelSpec] = {}
        for stage in self.stage_configs():
            for role, spec in stage.method.models(stage).items():
                if models.setdefault(role, spec) != spec:
                    raise UserError(f"curriculum.stages: two stages have different {role} models")
        return models

    @property
    def has_critic(self) -> bool:
        return any(spec.is_critic for spec in self.models.values())

    @property
    def evaluates(self) -> bool:
        return bool(self.data.eval)

    @property
    def has_teacher(self) -> bool:
        return any(spec.path for spec in self.models.values())

    @property
    def draws_tasks(self) -> bool:
        return not (self.is_served or self.rollout.replay)

    @property
    def samples_episodes(self) -> bool:
        """Whether the agent makes the training episodes, and not callers, files or the data."""
        return self.draws_tasks and not self.is_given

    def stage_configs(self) -> list["Config"]:
        """Returns each stage's config, as if that stage were the whole run."""
        return list(map(self._of_stage, self.curriculum.stages)) or [self]

    def _of_stage(self, stage: StageConfig) -> "Config":
        def changed(section: Section, **values: Any) -> Section:
            return section.model_copy(update={k: v for k, v in values.items() if v is not None})

        sections = {
            "curriculum": CurriculumConfig(),
            "algorithm": stage.algorithm or self.algorithm,
            "data": changed(self.data, train=stage.data),
            "distillation": changed(self.distillation, teacher=stage.teacher),
            "trainer": changed(self.trainer, lr=stage.lr),
        }
        return self.model_copy(update=sections)

    @property
    def stage_schedule(self) -> StageSchedule | None:
        steps = [stage.steps for stage in self.curriculum.stages]
        return StageSchedule(steps) if steps else None

    @property
    def episodes_per_step(self) -> int:
        if self.is_served:
            return self.serve.records_per_step
        return self.rollout.tasks_per_step * (1 if self.is_given else self.rollout.group_size)

    @property
    def is_given(self) -> bool:
        """Whether each row of the data is an episode, and the agent only evaluates."""
        return self.method.is_supervised and not self.rollout.replay

    @property
    def is_served(self) -> bool:
        """Whether the episodes come from callers, so that there are no tasks."""
        return not self.data.train

    @property
    def shared_dir(self) -> Path:
        """Each profile works in a folder of its own inside this."""
        return self.run.dir.parent if self.model.profile else self.run.dir

    @property
    def correction_mode(self) -> Literal["none", "truncate", "mask"]:
        if self.correction.mode == "auto":
            is_stale = self.cluster.max_staleness or self.rollout.replay or self.is_served
            is_rounded = self.trainer.lora_rank and self._may_round_adapters
            differs = is_stale or is_rounded or self.corrects_bfloat16
            return "truncate" if differs and not self.method.is_supervised else "none"
        return self.correction.mode

    @property
    def corrects_bfloat16(self) -> bool:
        """Whether the loss corrects for bfloat16's rounding.

        In bfloat16, sampler and trainer round differently even with the same weights.
        """
        dtype, is_accelerator = self.model.dtype, self.cluster.device not in ("auto", "cpu")
        is_bfloat16 = dtype == "bfloat16" or (dtype == "auto" and is_accelerator)
        return is_bfloat16 and self.correction.bfloat16

    @property
    def _may_round_adapters(self) -> bool:
        """Merged into bfloat16 weights, much of a small update is lost to the samplers."""
        dtype = self.model.dtype
        return dtype == "bfloat16" or (dtype == "auto" and self.cluster.device != "cpu")

    def with_reply_limit(self, context_tokens: int) -> "Config":
        """Returns the config with a number for a `rollout.max_new_tokens` of `auto`.

        That number leaves half the context for prompts.
        """
        if (rollout := self.rollout).max_new_tokens != "auto":
            return self
        limit = max(min(rollout.reply_tokens, context_tokens // 2), rollout.min_new_tokens, 1)
        return self.with_values({"rollout.max_new_tokens": limit})

    def with_steps_for(self, tasks: int) -> "Config":
        """Returns the config with the steps that `run.epochs` take, or a smaller `run.steps`."""
        if not (run := self.run).epochs or not tasks:
            return self
        steps = math.ceil(round(run.epochs * tasks / self.rollout.tasks_per_step, 9))
        most = run.steps if "steps" in run.model_fields_set else steps
        return self.with_values({"run.steps": max(1, min(steps, most))})

    def with_values(self, values: dict[str, Any]) -> "Config":
        """Returns a validated copy with these values, by dotted key."""
        sections = self.model_dump(exclude_unset=True)
        for key, value in values.items():
            section, name = key.split(".")
            sections[section][name] = value
        return Config.model_validate(sections)

    def flat(self) -> dict[str, Any]:
        """Values by dotted key, as JSON types."""
        sections = self.model_dump(mode="json").items()
        return {f"{name}.{key}": value for name, keys in sections for key, value in keys.items()}


@cache
def keys() -> dict[str, tuple[Any, list[object]]]:
    """Returns every dotted key, with its default (or pydantic's marker for none) and its marks."""
    sections: dict[str, Any] = {name: f.annotation for name, f in Config.model_fields.items()}
    return {
        f"{name}.{key}": (field.default, [*section.marks, *field.metadata])
        for name, section in sections.items()
        for key, field in section.model_fields.items()
    }


@cache
def defaults() -> dict[str, Any]:
    return {key: default for key, (default, _) in keys().items()}


@cache
def marked(*wanted: object) -> tuple[str, ...]:
    """Returns the keys that have any of these marks."""
    return tuple(key for key, (_, marks) in keys().items() if any(m in wanted for m in marks))
