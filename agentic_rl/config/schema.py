"""Every key of a run's config, with its type and default."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from agentic_rl.core.errors import UserError
from agentic_rl.core.hub import Hub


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


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class ModelConfig(Section):
    path: str
    hub: Hub = "huggingface"
    mcore_weights: Path | None = None
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    chat_template_kwargs: dict[str, Any] = {}
    tool_format: Literal["auto", "hermes", "llama", "tags"] = "auto"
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
    name: Literal["grpo", "ppo", "reinforce", "training_free_grpo"] = "grpo"
    aggregation: Literal["token-mean", "seq-mean-token-mean", "seq-mean-token-sum"] = "token-mean"
    divide_by_std: bool = True
    clip_low: Fraction = 0.2
    clip_high: Amount = 0.2
    kl_coef: Amount = 0.0
    kl_estimator: Literal["k1", "k2", "k3"] = "k3"
    entropy_coef: Amount = 0.0
    updates_per_batch: Size = 1
    epochs_per_batch: Size = 1
    gamma: Fraction = 1.0
    gae_lambda: Fraction = 0.95
    adaptive_lambda_alpha: Positive | None = None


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
    backend: Literal["megatron"] = "megatron"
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
        rollout, trainer, correction = self.rollout, self.trainer, self.correction
        sampled = rollout.tasks_per_step * rollout.group_size
        episodes = self.serve.records_per_step if self.is_served else sampled
        problems = {
            "rollout.min_new_tokens is more than rollout.max_new_tokens": (
                rollout.min_new_tokens > rollout.max_new_tokens
            ),
            "rollout.group_size must be at least 2, as GRPO compares a task's episodes": (
                rollout.group_size < 2 and self.algorithm.name == "grpo"
            ),
            f"algorithm.updates_per_batch is more than a step's {episodes} episodes": (
                self.algorithm.updates_per_batch > episodes
            ),
            "cluster.address must be auto or HOST:PORT, with this command run on a node": (
                "://" in (self.cluster.address or "") or self.cluster.address in ("", "local")
            ),
            "run.dir must not be the folder of model.mcore_weights": (
                self.run.dir == self.model.mcore_weights
            ),
            "training_free_grpo runs its own episodes, so it takes no rollout.replay": (
                self.is_training_free and bool(rollout.replay)
            ),
            "trainer.min_lr is more than trainer.lr": trainer.min_lr > trainer.lr,
            "cluster.max_staleness needs cluster.placement to be disaggregated": (
                self.cluster.max_staleness > 0 and self.cluster.placement == "colocated"
            ),
            "correction.low is not below correction.high": correction.low >= correction.high,
            "correction.veto needs a correction.veto_high above correction.veto_low": (
                correction.veto != "none" and (correction.veto_high or 0) <= correction.veto_low
            ),
        }
        if found := [message for message, holds in problems.items() if holds]:
            raise ValueError("; ".join(found))
        return self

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
            return "truncate" if is_stale else "none"
        return self.correction.mode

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
