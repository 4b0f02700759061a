"""An embodied job's config."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import model_validator

from agentic_rl.cluster.config import ClusterConfig
from agentic_rl.config.permissions import SecurityConfig
from agentic_rl.core.section import (
    Amount,
    Auto,
    Count,
    Fraction,
    ImportPath,
    Positive,
    Resume,
    Section,
    Size,
)
from agentic_rl.loop.config import GuardsConfig, RunConfig
from agentic_rl.report.trackers.tracking import TrackersConfig

_Level = Literal["chunk", "action"]
_ON_POLICY = ("clip_low", "clip_high", "entropy_coef", "epochs_per_batch", "ratio_level")
_OFF_POLICY = ("updates_per_step", "replay_size", "tau", "critics", "initial_alpha")
_WITH_CRITIC = ("gamma", "reward_scale", "reward_level", "warmup_steps")
_KEYS_OF_METHOD = {
    "ppo": (*_ON_POLICY, *_WITH_CRITIC, "gae_lambda"),
    "grpo": (*_ON_POLICY, "group_size"),
    "sac": (*_OFF_POLICY, *_WITH_CRITIC),
    "rlpd": (*_OFF_POLICY, *_WITH_CRITIC),
}
# Of the sections that a language model's job has too, these keys mean nothing here.
_REFUSED = (
    *("run.epochs", "run.start_from", "run.export_mcore", "run.profile_step"),
    *("guards.max_failure_rate", "cluster.placement", "cluster.trainer_devices"),
    *("cluster.streaming", "cluster.nodes", "cluster.send_variables", "cluster.send_files"),
    *("cluster.sync_bucket_mib", "cluster.sync_via_host", "cluster.peak_tflops"),
)


class EnvConfig(Section):
    id: Annotated[str | None, Resume.FIXED] = None
    path: ImportPath | None = None
    options: Annotated[dict[str, Any], Resume.RESCORES] = {}
    batched: bool = False
    realtime: bool = False
    max_episode_steps: Annotated[Size | None, Resume.RESCORES] = None
    count: Size = 8
    workers: Size = 1
    decisions_per_step: Size = 128
    eval_episodes: Annotated[Count, Resume.RESCORES] = 20
    video: bool = False

    @property
    def name(self) -> str:
        return self.id or self.path or ""

    def conflicts(self) -> Iterator[str]:
        if bool(self.id) == bool(self.path):
            yield "give either env.id or env.path"
        if self.count % self.workers:
            yield "env.count must be a multiple of env.workers"
        if self.batched and self.path and self.max_episode_steps:
            yield "a batched simulator keeps its own time, so leave env.max_episode_steps out"
        if self.video and (self.batched or not self.eval_episodes):
            yield "env.video needs env.eval_episodes, and a simulator that is not batched"
        if self.realtime and self.eval_episodes:
            yield (
                "an evaluation would open the robot a second time, so env.realtime needs "
                "env.eval_episodes: 0; `agentic_rl eval` scores it afterwards"
            )


class PolicyConfig(Section):
    marks = (Resume.FIXED,)

    kind: Literal["mlp", "cnn", "flow", "vla"] = "mlp"
    path: ImportPath | None = None
    options: dict[str, Any] = {}
    hidden: tuple[Size, ...] = (64, 64)
    chunk: Size = 1
    normalize: bool = True
    log_std: float = -0.5
    flow_method: Literal["sde", "noise"] = "sde"
    flow_steps: Size = 4
    flow_noise: Positive = 0.5
    model: str | None = None
    actions: Literal["tokens", "flow"] = "tokens"
    bins: Size = 256
    image_size: Size = 256
    lora_rank: Count = 16

    @property
    def has_flow(self) -> bool:
        return self.kind == "flow" or (self.kind == "vla" and self.actions == "flow")

    def conflicts(self) -> Iterator[str]:
        if self.path and self.kind != "mlp":
            yield "give either policy.kind or policy.path"
        if (self.kind == "vla") != bool(self.model):
            yield "policy.kind: vla and policy.model go together"
        if self.options and not self.path:
            yield "policy.options are the arguments of policy.path"


class AlgorithmConfig(Section):
    name: Annotated[Literal["ppo", "grpo", "sac", "rlpd"], Resume.FIXED] = "ppo"
    minibatch_size: Size = 256
    gamma: Fraction = 0.99
    reward_scale: Positive = 1.0
    reward_level: _Level = "action"
    warmup_steps: Count = 0
    gae_lambda: Fraction = 0.95
    clip_low: Fraction = 0.2
    clip_high: Positive = 0.2
    entropy_coef: Amount = 0.0
    epochs_per_batch: Size = 10
    ratio_level: _Level = "chunk"
    group_size: Size = 8
    updates_per_step: Size | Auto = "auto"
    replay_size: Annotated[Size, Resume.FIXED] = 1_000_000
    tau: Fraction = 0.005
    critics: Annotated[Size, Resume.FIXED] = 2
    initial_alpha: Positive = 1.0

    @property
    def is_off_policy(self) -> bool:
        return self.name in ("sac", "rlpd")

    def unused(self) -> list[str]:
        """Returns the keys that were changed, and that this method does not read."""
        used = ("name", "minibatch_size", *_KEYS_OF_METHOD[self.name])
        return [key for key in self.model_dump(exclude_defaults=True) if key not in used]


class DemonstrationsConfig(Section):
    path: ImportPath | None = None
    episodes: Size = 10
    cloning_steps: Annotated[Count, Resume.FIXED] = 0
    updates_per_step: Size = 500
    lr: Positive = 1e-3


class TrainerConfig(Section):
    lr: Amount = 3e-4
    critic_lr: Amount | Auto = "auto"
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    max_grad_norm: Positive | None = 0.5
    micro_batch_size: Size | Auto = "auto"


class EmbodiedConfig(Section):
    env: EnvConfig
    policy: PolicyConfig
    algorithm: AlgorithmConfig
    demonstrations: DemonstrationsConfig
    trainer: TrainerConfig
    cluster: ClusterConfig
    guards: GuardsConfig
    run: RunConfig
    trackers: TrackersConfig
    security: SecurityConfig

    @model_validator(mode="after")
    def _check_across_keys(self) -> "EmbodiedConfig":
        if found := list(self.conflicts()):
            raise ValueError("; ".join(found))
        return self

    def conflicts(self) -> Iterator[str]:
        for name, section in self:
            yield from section.conflicts()
            changed = (f"{name}.{key}" for key in section.model_dump(exclude_defaults=True))
            yield from (f"{key} is not for a job with env" for key in changed if key in _REFUSED)
        if self.run.patience and not self.evaluates:
            yield "run.patience needs env.eval_episodes"
        yield from self._method_conflicts()
        yield from self._demonstration_conflicts()

    def _method_conflicts(self) -> Iterator[str]:
        env, keys = self.env, self.algorithm
        if keys.name == "grpo" and (keys.group_size < 2 or env.count % keys.group_size):
            yield "grpo needs an algorithm.group_size of 2 or more that divides env.count"
        if keys.name == "grpo" and env.batched:
            yield "a group shares its first state, which env.batched cannot set; use ppo"
        if keys.is_off_policy and self.policy.kind not in ("mlp", "cnn"):
            yield f"policy.kind: {self.policy.kind} trains by ppo or grpo"
        if env.realtime and (not keys.is_off_policy or keys.updates_per_step == "auto"):
            yield "env.realtime needs sac or rlpd, and a number for algorithm.updates_per_step"

    def _demonstration_conflicts(self) -> Iterator[str]:
        keys = self.demonstrations
        if keys.cloning_steps and not keys.path:
            yield "demonstrations.cloning_steps needs demonstrations.path"
        if keys.path and not keys.cloning_steps and self.algorithm.name != "rlpd":
            yield "demonstrations.path needs demonstrations.cloning_steps, or algorithm.name: rlpd"
        if keys.path and self.env.batched:
            yield "demonstrations.path acts in one simulator, so it cannot go with env.batched"

    @property
    def evaluates(self) -> bool:
        return bool(self.env.eval_episodes)

    @property
    def last_warmup_step(self) -> int:
        return self.demonstrations.cloning_steps + self.algorithm.warmup_steps

    def flat(self) -> dict[str, Any]:
        """Values by dotted key, as JSON types."""
        sections = self.model_dump(mode="json").items()
        return {f"{name}.{key}": value for name, keys in sections for key, value in keys.items()}


def marks_by_key() -> dict[str, list[object]]:
    sections: dict[str, Any] = {n: f.annotation for n, f in EmbodiedConfig.model_fields.items()}
    return {
        f"{name}.{key}": [*section.marks, *field.metadata]
        for name, section in sections.items()
        for key, field in section.model_fields.items()
    }
