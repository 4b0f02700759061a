"""Every key of a run's config, with its type and default."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from agentic_rl.config.conflicts import conflicts
from agentic_rl.config.presets import PRESETS
from agentic_rl.core.agent_path import split_agent_path
from agentic_rl.core.errors import UserError
from agentic_rl.core.hub import Hub
from agentic_rl.core.rota import Rota


def _not_a_flag(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number")
    return value


def _known_encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError("should be an encoding, such as gbk or cp1252") from None
    return name


def _variable_name(name: str) -> str:
    """Not a ValueError, whose message would show the value, which is probably a key."""
    if not re.fullmatch(r"[A-Za-z_]\w*", name) or (len(name) > 32 and not name.isupper()):
        raise UserError(
            "api_key_env must be the name of a variable that holds the key, not the key"
        )
    return name


def _import_path(path: str) -> str:
    if not split_agent_path(path)[1]:
        raise ValueError("your own, as file.py:name or module:name")
    return path


ENDLESS = 10**9  # steps

_Number = BeforeValidator(_not_a_flag)
Count = Annotated[int, Field(ge=0), _Number]
Size = Annotated[int, Field(ge=1), _Number]
Amount = Annotated[float, Field(ge=0), _Number]
Positive = Annotated[float, Field(gt=0), _Number]
Fraction = Annotated[float, Field(ge=0, le=1), _Number]
BelowOne = Annotated[float, Field(ge=0, lt=1), _Number]
Auto = Literal["auto"]
VariableName = Annotated[str, AfterValidator(_variable_name)]
ImportPath = Annotated[str, AfterValidator(_import_path)]
Method = Literal[
    "grpo",
    "dr_grpo",
    "rloo",
    "gspo",
    "cispo",
    "dapo",
    "reinforce",
    "reinforce_pp",
    "reinforce_pp_baseline",
    "ppo",
    "sft",
    "opd",
    "opsd",
    "agent_opsd",
    "tempo",
    "training_free_grpo",
]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class ModelConfig(Section):
    path: str
    hub: Hub = "huggingface"
    mcore_weights: Path | None = None
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    chat_template_kwargs: dict[str, Any] = {}
    tool_format: Literal["auto", "hermes", "llama", "tags"] = "auto"
    vision: bool = False
    image_options: dict[str, Any] = {}
    base_url: str | None = None
    api_key_env: VariableName = "OPENAI_API_KEY"
    profile: str | None = None


class DataConfig(Section):
    train: str
    eval: str | None = None
    hub: Hub = "huggingface"
    encoding: Annotated[str, AfterValidator(_known_encoding)] | None = None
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


class ServeConfig(Section):
    host: str = "127.0.0.1"
    port: Annotated[int, Field(ge=0, le=65535), _Number] = 8000
    api_key_env: VariableName = "AGENTIC_RL_API_KEY"
    records_per_step: Size = 16
    max_waiting: Size = 100_000


class ApiConfig(Section):
    max_concurrency: Size = 16
    requests_per_minute: Size | None = None
    tokens_per_minute: Size | None = None
    timeout_s: Positive = 240.0
    max_attempts: Size = 10


class AlgorithmConfig(Section):
    name: Method | ImportPath = "grpo"
    options: dict[str, Any] = {}
    loss: (
        Literal["ppo", "gspo", "cispo", "importance_sampling", "cross_entropy", "jsd"] | ImportPath
    ) = "ppo"
    advantage: ImportPath | None = None
    aggregation: Literal[
        "token-mean", "seq-mean-token-mean", "seq-mean-token-sum", "seq-mean-token-sum-norm"
    ] = "token-mean"
    divide_by_std: bool = True
    clip_low: Fraction = 0.2
    clip_high: Amount = 0.2
    dual_clip: Annotated[float, Field(gt=1), _Number] | None = None
    kl_coef: Amount = 0.0
    kl_in: Literal["loss", "reward"] = "loss"
    kl_estimator: Literal["auto", "k1", "k2", "k3"] = "auto"
    kl_target: Positive | None = None
    kl_horizon: Size = 10_000
    max_draws: Size = 1
    overlong_share: Fraction = 0.0
    entropy_coef: Amount = 0.0
    updates_per_batch: Size = 1
    epochs_per_batch: Size = 1
    gamma: Fraction = 1.0
    gae_lambda: Fraction = 0.95
    adaptive_lambda_alpha: Positive | None = None

    @model_validator(mode="before")
    @classmethod
    def _with_preset(cls, keys: Any) -> Any:
        return PRESETS.get(str(keys.get("name")), {}) | keys if isinstance(keys, dict) else keys


class SftConfig(Section):
    prompt: str = "{prompt}"
    completion: str = "{completion}"


class DistillationConfig(Section):
    teachers: dict[str, str] = {}
    teacher: str | None = None
    hint: str | None = None
    turn_decay: Fraction = 0.95
    turn_mix: Fraction = 0.5
    turn_bound: Fraction = 0.2

    @property
    def chosen(self) -> str | None:
        """The only one needs no naming."""
        return self.teacher or (next(iter(self.teachers)) if len(self.teachers) == 1 else None)


class TempoConfig(Section):
    segment_turns: Size = 10
    value_samples: Size = 2
    critic_tokens: Size = 256
    max_return: Positive = 1.0
    stored_states: Size = 256
    fresh_share: Fraction = 0.25
    warmup_steps: Count = 4


class StageConfig(Section):
    steps: Size
    data: str | None = None
    algorithm: AlgorithmConfig | None = None
    teacher: str | None = None
    lr: Amount | None = None


class CurriculumConfig(Section):
    stages: tuple[StageConfig, ...] = ()


class CriticConfig(Section):
    lr: Amount = 1e-5
    warmup_steps: Count = 0
    gae_lambda: Fraction = 1.0
    value_clip: Positive = 0.2
    updates_per_batch: Size = 8
    epochs_per_batch: Size = 2


class LibraryConfig(Section):
    start: Path | None = None
    domain: Literal["general", "maths", "web"] = "general"
    graded: bool = True
    max_words: Size = 32
    max_edits: Size = 1
    max_new_tokens: Size = 4096
    retries: Count = 3


class CorrectionConfig(Section):
    mode: Literal["auto", "none", "truncate", "mask"] = "auto"
    level: Literal["token", "sequence", "geometric"] = "token"
    low: Amount = 0.0
    high: Positive = 2.0
    veto: Literal["none", "max", "geometric", "kl3"] = "none"
    veto_low: Amount = 0.0
    veto_high: Positive | None = None
    veto_negative_only: bool = False


class RolloutConfig(Section):
    backend: Literal["auto", "embedded", "vllm", "remote"] = "auto"
    replay: Path | None = None
    tasks_per_step: Size = 4
    group_size: Size = 8
    max_new_tokens: Size = 256
    min_new_tokens: Count = 0
    max_context_tokens: Size | Auto = "auto"
    max_prompt_tokens: Size | None = None
    temperature: Positive = 1.0
    top_k: Size | None = None
    top_p: Fraction = 1.0
    min_p: Fraction = 0.0
    eval_temperature: Amount = 0.0
    eval_samples: Size = 1
    workers: Size = 1
    max_episodes_per_worker: Size = 256
    replicas: Size | Auto = "auto"
    tensor_parallel: Size = 1
    sleep_level: Annotated[Literal["auto", 1, 2], _Number] = "auto"
    memory_fraction: Annotated[float, Field(gt=0, le=1), _Number] = 0.8
    capture_graphs: bool = True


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
    recompute: bool = False
    offload: bool | Auto = "auto"
    tensor_parallel: Size = 1
    sequence_parallel: bool = True
    pipeline_parallel: Size = 1
    virtual_pipeline_parallel: Size = 1
    expert_parallel: Size = 1


class ClusterConfig(Section):
    device: Literal["auto", "cpu", "cuda", "npu"] = "auto"
    devices: Size | Auto = "auto"
    placement: Literal["colocated", "disaggregated"] = "colocated"
    max_staleness: Count = 0
    address: str | None = None
    sync_bucket_mib: Positive = 128.0
    sync_via_host: bool = False


class GuardsConfig(Section):
    max_failure_rate: BelowOne = 0.5
    max_mean_logprob_gap: Positive | Auto = "auto"


class RunConfig(Section):
    dir: Path
    steps: Size = 24
    seed: Count = 0
    save_every: Count = 10
    keep_checkpoints: Size = 2
    eval_every: Count = 10
    max_restarts: Count = 3
    export_mcore: bool = False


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
    def rota(self) -> Rota | None:
        return Rota([s.steps for s in self.curriculum.stages]) if self.curriculum.stages else None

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

    def with_values(self, values: dict[str, Any]) -> "Config":
        """By dotted key."""
        sections = self.model_dump()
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
