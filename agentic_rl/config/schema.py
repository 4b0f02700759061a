"""Every key of a run's config, with its type and default."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from agentic_rl.config.conflicts import conflicts
from agentic_rl.config.method_keys import (
    AlgorithmConfig,
    CorrectionConfig,
    CriticConfig,
    CurriculumConfig,
    DistillationConfig,
    LibraryConfig,
    SftConfig,
    StageConfig,
    TempoConfig,
)
from agentic_rl.config.values import (
    Amount,
    Auto,
    BelowOne,
    Count,
    Encoding,
    Fraction,
    Label,
    NotAFlag,
    OneOrSeveral,
    Positive,
    Section,
    Size,
    VariableName,
)
from agentic_rl.core.stages import StageSchedule
from agentic_rl.runtime.hub import Hub

ENDLESS = 10**9  # steps
_AUTO_REPLY_TOKENS = 32768  # a thinking model may need that many
TrackerName = Literal["tensorboard", "swanlab", "wandb", "mlflow"]


class ModelConfig(Section):
    path: str
    hub: Hub = "huggingface"
    mcore_weights: Path | None = None
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    chat_template: Path | None = None
    chat_template_kwargs: dict[str, Any] = {}
    tool_format: Literal[
        "auto", "hermes", "llama", "qwen_xml", "glm", "deepseek", "harmony", "mistral", "tags"
    ] = "auto"
    vision: bool = False
    image_options: dict[str, Any] = {}
    base_url: str | None = None
    api_key_env: VariableName | None = None
    extra_body: dict[str, Any] = {}
    profile: str | None = None


class DataConfig(Section):
    train: str
    eval: str | None = None
    hub: Hub = "huggingface"
    encoding: Encoding | None = None
    shuffle: bool = True
    max_eval_tasks: Size | None = None
    view: Literal["unchanged", "strings", "verl"] = "unchanged"


class AgentConfig(Section):
    path: str
    timeout_s: Positive = 600.0
    name: str = "agent"
    max_steps: Size = 5
    stepwise: bool = False


class GatewayConfig(Section):
    enabled: bool = False
    max_body_mib: Positive = 16.0
    ignore_sampling: bool = False
    empty_reply_when_full: bool = False
    models: Annotated[tuple[Label, ...], OneOrSeveral] = ()
    pass_env: Annotated[tuple[str, ...], OneOrSeveral] = ()
    repairs: Count = 2


class ServeConfig(Section):
    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535), NotAFlag] = 8000
    api_key_env: VariableName = "AGENTIC_RL_API_KEY"
    records_per_step: Size = 16
    max_waiting: Size = 100_000


class ApiConfig(Section):
    max_concurrency: Size = 16
    requests_per_minute: Size | None = None
    tokens_per_minute: Size | None = None
    timeout_s: Positive | Auto = "auto"
    max_attempts: Size = 10


class RolloutConfig(Section):
    backend: Literal["auto", "embedded", "vllm", "remote"] = "auto"
    replay: Path | None = None
    tasks_per_step: Size = 4
    group_size: Size = 8
    max_new_tokens: Size | Auto = "auto"
    min_new_tokens: Count = 0
    max_context_tokens: Size | Auto = "auto"
    max_prompt_tokens: Size | None = None
    temperature: Positive = 1.0
    top_k: Size | None = None
    top_p: Fraction = 1.0
    min_p: Fraction = 0.0
    eval_temperature: Amount | Auto = "auto"
    eval_samples: Size = 1
    workers: Size = 1
    max_episodes_per_worker: Size = 256
    replicas: Size | Auto = "auto"
    tensor_parallel: Size = 1
    sleep_level: Annotated[Literal["auto", 1, 2], NotAFlag] = "auto"
    memory_fraction: Annotated[float, Field(gt=0, le=1), NotAFlag] = 0.8
    capture_graphs: bool = True
    share_prefixes: bool = True

    @property
    def reply_tokens(self) -> int:
        """`max_new_tokens` as a number. `Config.with_reply_limit` fits `auto` to a local model."""
        return _AUTO_REPLY_TOKENS if self.max_new_tokens == "auto" else self.max_new_tokens


class TrainerConfig(Section):
    backend: Literal["megatron", "hf"] = "megatron"
    lora_rank: Size | None = None
    lora_alpha: Size = 32
    lora_targets: tuple[str, ...] = ()
    lr: Amount = 1e-6
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    min_lr: Amount = 0.0
    warmup_steps: Count = 0
    weight_decay: Amount = 0.0
    adam_betas: tuple[BelowOne, BelowOne] = (0.9, 0.999)
    adam_eps: Positive = 1e-8
    max_grad_norm: Positive | None = 1.0
    micro_batch_tokens: Size | Auto = "auto"
    share_prefixes: bool = True
    recompute: bool | Auto = "auto"
    offload: bool | Auto = "auto"
    tensor_parallel: Size = 1
    sequence_parallel: bool = True
    context_parallel: Size = 1
    pipeline_parallel: Size = 1
    virtual_pipeline_parallel: Size = 1
    expert_parallel: Size = 1


class ClusterConfig(Section):
    device: Literal["auto", "cpu", "cuda", "npu"] = "auto"
    devices: Size | Auto = "auto"
    placement: Literal["colocated", "disaggregated"] = "colocated"
    max_staleness: Count = 0
    address: str | None = None
    send_variables: Annotated[tuple[VariableName, ...], OneOrSeveral] = ()
    send_files: Annotated[tuple[str, ...], OneOrSeveral] = ()
    sync_bucket_mib: Positive = 128.0
    sync_via_host: bool = False
    peak_tflops: Positive | Auto = "auto"


class GuardsConfig(Section):
    max_failure_rate: BelowOne = 0.5
    max_mean_logprob_gap: Positive | Auto = "auto"
    max_skipped_steps: Count = 5


class RunConfig(Section):
    dir: Path
    steps: Size = 24
    seed: Count = 0
    save_every: Count = 10
    keep_checkpoints: Size = 2
    eval_every: Count = 10
    max_restarts: Count = 3
    stall_timeout_s: Positive = 600.0
    export_mcore: bool = False
    profile_step: Size | None = None


class TrackersConfig(Section):
    use: Annotated[tuple[TrackerName, ...], OneOrSeveral] = ()
    project: Label = "agentic_rl"
    run_name: Label | None = None
    timeout_s: Positive = 60.0


class SecurityConfig(Section):
    strict_paths: bool = False


class Config(Section):
    model: ModelConfig
    data: DataConfig
    agent: AgentConfig
    gateway: GatewayConfig
    serve: ServeConfig
    api: ApiConfig
    algorithm: AlgorithmConfig
    sft: SftConfig
    distillation: DistillationConfig
    tempo: TempoConfig
    curriculum: CurriculumConfig
    critic: CriticConfig
    library: LibraryConfig
    correction: CorrectionConfig
    rollout: RolloutConfig
    trainer: TrainerConfig
    cluster: ClusterConfig
    guards: GuardsConfig
    run: RunConfig
    trackers: TrackersConfig
    security: SecurityConfig

    @model_validator(mode="after")
    def _check_across_keys(self) -> "Config":
        if found := conflicts(self):
            raise ValueError("; ".join(found))
        for number, stage in enumerate(self.curriculum.stages):
            if found := conflicts(self._of_stage(stage)):
                raise ValueError(f"curriculum.stages[{number}]: {'; '.join(found)}")
        return self

    def stage_configs(self) -> list["Config"]:
        """Each stage's, as if it were the whole run."""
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
        return (
            StageSchedule([s.steps for s in self.curriculum.stages])
            if self.curriculum.stages
            else None
        )

    @property
    def teachers_in_use(self) -> list[str]:
        stages = (stage for stage in self.stage_configs() if stage.algorithm.name == "opd")
        return sorted({stage.distillation.chosen or "" for stage in stages})

    @property
    def episodes_per_step(self) -> int:
        if self.is_served:
            return self.serve.records_per_step
        return self.rollout.tasks_per_step * (1 if self.is_given else self.rollout.group_size)

    @property
    def is_given(self) -> bool:
        """Then each of its rows is an episode, and the agent only evaluates."""
        return self.algorithm.name == "sft" and not self.rollout.replay

    @property
    def is_served(self) -> bool:
        """Then it has no tasks: its episodes come from callers."""
        return not self.data.train

    @property
    def is_training_free(self) -> bool:
        return self.algorithm.name == "training_free_grpo"

    @property
    def shared_dir(self) -> Path:
        """Each profile works in a folder of its own inside this."""
        return self.run.dir.parent if self.model.profile else self.run.dir

    @property
    def correction_mode(self) -> Literal["none", "truncate", "mask"]:
        if self.correction.mode == "auto":
            is_stale = self.cluster.max_staleness or self.rollout.replay or self.is_served
            differs = is_stale or (self.trainer.lora_rank and self._may_round_adapters)
            return "truncate" if differs and self.algorithm.name != "sft" else "none"
        return self.correction.mode

    @property
    def _may_round_adapters(self) -> bool:
        """Merged into bfloat16 weights, much of a small update is lost to the samplers."""
        dtype = self.model.dtype
        return dtype == "bfloat16" or (dtype == "auto" and self.cluster.device != "cpu")

    def with_reply_limit(self, context_tokens: int) -> "Config":
        """With a number for a `rollout.max_new_tokens` of `auto`, which leaves half for prompts."""
        if (rollout := self.rollout).max_new_tokens != "auto":
            return self
        limit = max(min(rollout.reply_tokens, context_tokens // 2), rollout.min_new_tokens, 1)
        return self.with_values({"rollout.max_new_tokens": limit})

    def with_values(self, values: dict[str, Any]) -> "Config":
        """By dotted key."""
        sections = self.model_dump(exclude_unset=True)
        for key, value in values.items():
            section, name = key.split(".")
            sections[section][name] = value
        return Config.model_validate(sections)

    def flat(self) -> dict[str, Any]:
        """Values by dotted key, as JSON types."""
        sections = self.model_dump(mode="json").items()
        return {f"{name}.{key}": value for name, keys in sections for key, value in keys.items()}


def defaults() -> dict[str, Any]:
    """Every dotted key, with its default or pydantic's marker for none."""
    return {
        f"{name}.{key}": field.default
        for name, section in Config.__annotations__.items()
        for key, field in section.model_fields.items()
    }
