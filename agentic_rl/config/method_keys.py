"""The sections of a config that say how a model learns."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from agentic_rl.config.presets import PRESETS
from agentic_rl.config.values import (
    Amount,
    Count,
    Fraction,
    ImportPath,
    NotAFlag,
    Positive,
    Section,
    Size,
)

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
    dual_clip: Annotated[float, Field(gt=1), NotAFlag] | None = None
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
    max_new_tokens: Size = 32768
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
