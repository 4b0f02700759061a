"""What a method declares about itself, and the config's sections that any method may read."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, model_validator

from agentic_rl.algorithms.config import Aggregation
from agentic_rl.core.section import (
    FOR_METHOD,
    Amount,
    Component,
    Fraction,
    ImportPath,
    Names,
    NotAFlag,
    OnlyFor,
    Positive,
    Resume,
    Section,
    Size,
    UnusedIf,
)
from agentic_rl.data.config import TrainSets
from agentic_rl.methods.registry import DEFAULT_METHOD, METHODS
from agentic_rl.models.config import ModelSpec

LossName = Literal["ppo", "gspo", "cispo", "importance_sampling", "cross_entropy", "jsd"]
_IF_BUILT_IN = UnusedIf("algorithm.name", *METHODS.built_in, because="the method is not your own")
_IF_OWN_ADVANTAGE = UnusedIf("algorithm.advantage", because="the advantage is your own")
_IF_UNCLIPPED = UnusedIf("algorithm.clips", False, because="the loss is {c.algorithm.loss}")
_IF_ONE_UPDATE = UnusedIf("algorithm.updates", 1, because="a batch gets only one update")
_IF_NO_KL = UnusedIf("algorithm.kl_coef", 0, because="algorithm.kl_coef is 0")
_IF_NO_REWARD = UnusedIf("method.uses_rewards", False, because="{c.algorithm.name} uses no reward")
_IF_ADAPTIVE = UnusedIf("algorithm.adaptive_lambda_alpha", because="lambda is adaptive")
_IF_NO_TEACHER = UnusedIf("has_teacher", False, because="{c.algorithm.name} has no teacher")
_DualClip = Annotated[Annotated[float, Field(gt=1), NotAFlag] | None, _IF_UNCLIPPED, _IF_ONE_UPDATE]


class Method(Component):
    """A method's needs, which are known before any model is loaded."""

    default_keys: ClassVar[dict[str, Any]] = {}  # for the `algorithm` section; the user's win
    trains_weights: ClassVar[bool] = True  # if not, it learns a library, and starts no Ray
    needs_groups: ClassVar[bool] = False  # it compares a task's episodes
    uses_rewards: ClassVar[bool] = True
    is_supervised: ClassVar[bool] = False  # its episodes are the data's own conversations
    can_serve: ClassVar[bool] = False  # it learns from lone rated completions
    needs_sampling_weights: ClassVar[bool] = False  # so no episode may be stale
    # A group's advantages need no other group, so it may be trained while those are being sampled.
    is_groupwise: ClassVar[bool] = False
    takes_replay: ClassVar[bool] = True
    can_be_stage: ClassVar[bool] = True
    takes_plugins: ClassVar[bool] = True
    takes_roles: ClassVar[bool] = True  # it can learn from each role's turns as from an episode
    gives_teacher_rows: ClassVar[bool] = False  # which a loss over whole distributions needs

    @classmethod
    def models(cls, config: Any) -> dict[str, ModelSpec]:
        """Returns the models that it needs, by role, given the config of its stage."""
        return {}

    @classmethod
    def can_stream(cls, config: Any) -> bool:
        """Whether a step is one update, whose gradient can be added up group by group."""
        keys = config.algorithm
        is_one_update = keys.updates_per_batch == keys.epochs_per_batch == 1
        return cls.is_groupwise and is_one_update and not config.has_critic

    @classmethod
    def conflicts(cls, config: Any) -> Iterator[str]:
        """Yields a message for each thing in its stage's config that it cannot work with."""
        keys, name = config.algorithm, config.algorithm.name
        yield from cls._conflicts_with_episodes(config)
        if keys.updates_per_batch > (episodes := config.episodes_per_step):
            yield f"algorithm.updates_per_batch is more than a step's {episodes} episodes"
        if keys.loss == "jsd" and not cls.gives_teacher_rows:
            able = METHODS.names_of(lambda method: method.gives_teacher_rows)
            yield f"algorithm.loss: jsd goes only with {able}"
        if keys.kl_coef and keys.kl_in == "reward" and not cls.uses_rewards:
            yield f"{name} has no use for rewards, so algorithm.kl_in must be loss"
        if not (config.agent.path or config.is_served or cls.is_supervised):
            yield "agent.path is required"

    @classmethod
    def _conflicts_with_episodes(cls, config: Any) -> Iterator[str]:
        name, filters = config.algorithm.name, config.algorithm.max_draws > 1
        if config.rollout.group_size < 2 and (cls.needs_groups or filters):
            yield f"rollout.group_size must be at least 2, as {name} compares a task's episodes"
        if config.rollout.replay and not cls.takes_replay:
            yield f"{name} runs its own episodes, so it takes no rollout.replay"
        if config.roles.listed and not cls.takes_roles:
            yield f"{name} learns from one conversation, so it takes no roles"
        if config.cluster.max_staleness and cls.needs_sampling_weights:
            yield f"{name} needs the weights that sampled, so cluster.max_staleness must be 0"
        if filters and (cls.is_supervised or config.is_served):
            yield f"algorithm.max_draws above 1 drops groups by their rewards, which {name} cannot"


class AlgorithmConfig(Section):
    name: Annotated[str, METHODS.annotation(), Names.CODE, Resume.FIXED] = DEFAULT_METHOD
    options: Annotated[dict[str, Any], _IF_BUILT_IN] = {}
    loss: Annotated[LossName | ImportPath, Names.CODE] = "ppo"
    advantage: Annotated[ImportPath | None, Names.CODE, OnlyFor("algorithm.name", True)] = None
    aggregation: Aggregation = "token-mean"
    divide_by_std: Annotated[bool, FOR_METHOD, _IF_OWN_ADVANTAGE] = True
    clip_low: Annotated[Fraction, _IF_UNCLIPPED, _IF_ONE_UPDATE] = 0.2
    clip_high: Annotated[Amount, _IF_UNCLIPPED, _IF_ONE_UPDATE] = 0.2
    dual_clip: Annotated[_DualClip, UnusedIf("algorithm.loss", "cispo")] = None
    kl_coef: Amount = 0.0
    kl_in: Annotated[Literal["loss", "reward"], _IF_NO_KL] = "loss"
    kl_estimator: Annotated[Literal["auto", "k1", "k2", "k3"], _IF_NO_KL] = "auto"
    kl_target: Positive | None = None
    kl_horizon: Annotated[Size, UnusedIf("algorithm.kl_target", None)] = 10_000
    max_draws: Size = 1
    overlong_share: Annotated[Fraction, _IF_NO_REWARD] = 0.0
    entropy_coef: Amount = 0.0
    updates_per_batch: Size = 1
    epochs_per_batch: Size = 1
    gamma: Annotated[Fraction, FOR_METHOD] = 1.0
    gae_lambda: Annotated[Fraction, FOR_METHOD, _IF_ADAPTIVE] = 0.95
    adaptive_lambda_alpha: Annotated[Positive | None, FOR_METHOD] = None

    @model_validator(mode="before")
    @classmethod
    def _with_methods_defaults(cls, keys: Any) -> Any:
        name = keys.get("name") if isinstance(keys, dict) else None
        is_known = isinstance(name, str) and name in METHODS
        return METHODS[keys["name"]].default_keys | keys if is_known else keys

    def conflicts(self) -> Iterator[str]:
        if self.kl_target and not self.kl_coef:
            yield "algorithm.kl_target needs an algorithm.kl_coef to start from"

    @property
    def clips(self) -> bool:
        return self.loss in ("ppo", "gspo", "cispo")

    @property
    def updates(self) -> int:
        return self.updates_per_batch * self.epochs_per_batch


class DistillationConfig(Section):
    teachers: Annotated[dict[str, str], Names.MODELS, _IF_NO_TEACHER] = {}
    teacher: Annotated[str | None, _IF_NO_TEACHER] = None
    hint: Annotated[str | None, FOR_METHOD] = None
    turn_decay: Annotated[Fraction, FOR_METHOD] = 0.95
    turn_mix: Annotated[Fraction, FOR_METHOD] = 0.5
    turn_bound: Annotated[Fraction, FOR_METHOD] = 0.2

    def teacher_spec(self) -> ModelSpec:
        """Returns the chosen teacher, for `Method.models`. The only one needs no naming."""
        if not self.teachers:
            raise ValueError("needs distillation.teachers")
        name = self.teacher or (len(self.teachers) == 1 and min(self.teachers))
        if not name or name not in self.teachers:
            raise ValueError(f"needs a teacher to be named, as one of {', '.join(self.teachers)}")
        return ModelSpec(self.teachers[name], key=f"distillation.teachers.{name}")


class StageConfig(Section):
    steps: Size
    data: TrainSets | None = None
    algorithm: AlgorithmConfig | None = None
    teacher: str | None = None
    lr: Amount | None = None


class CurriculumConfig(Section):
    stages: Annotated[tuple[StageConfig, ...], Names.STAGES] = ()
