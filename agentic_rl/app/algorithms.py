"""From a config's keys to the method that they describe."""

import dataclasses
import math
from typing import Any

from agentic_rl.agents.text import TextCodec
from agentic_rl.algorithms import advantages
from agentic_rl.algorithms import losses as objectives
from agentic_rl.algorithms.advantages import CustomAdvantage, OverlongPenalty
from agentic_rl.algorithms.critic import ClippedValueLoss, CriticUpdates
from agentic_rl.algorithms.losses import CustomObjective, KlControl, PolicyLoss
from agentic_rl.algorithms.rollout_correction import Correction
from agentic_rl.algorithms.updates import LrSchedule, PolicyUpdates
from agentic_rl.config.method_keys import AlgorithmConfig
from agentic_rl.config.presets import GRPO_FAMILY
from agentic_rl.config.schema import Config
from agentic_rl.errors import UserError
from agentic_rl.methods.base import GradientMethod
from agentic_rl.methods.distillation import AgentOpsd, FullVocabularyOpsd, Hinter, Opd, TurnCredit
from agentic_rl.methods.grpo import Grpo
from agentic_rl.methods.ppo import Ppo
from agentic_rl.methods.reinforce import Reinforce, ReinforcePlusPlus
from agentic_rl.methods.sft.method import Sft
from agentic_rl.methods.tempo.agent import Order
from agentic_rl.methods.tempo.method import StateStore, Tempo
from agentic_rl.runtime.load_object import load_named

Keys = dict[str, Any]


def build_method(config: Config, codec: TextCodec) -> GradientMethod:
    """For the config of one stage."""
    kind, own = _kind(config, Hinter(codec, config.distillation.hint or ""))
    return kind(**_common(config), **own)


def _kind(config: Config, hint: Hinter) -> tuple[type[GradientMethod], Keys]:
    keys, teaching = config.algorithm, config.distillation
    if ":" in keys.name:
        return _custom_method(keys), keys.options
    credit = TurnCredit(teaching.turn_decay, teaching.turn_mix, teaching.turn_bound)
    kinds: dict[str, tuple[type[GradientMethod], Keys]] = {
        **dict.fromkeys(GRPO_FAMILY, (Grpo, {"advantage": _advantage(keys)})),
        "rloo": (Grpo, {"advantage": advantages.leave_one_out}),
        "reinforce": (Reinforce, {}),
        "reinforce_pp": (ReinforcePlusPlus, {"gamma": keys.gamma}),
        "reinforce_pp_baseline": (ReinforcePlusPlus, {"group_baseline": True}),
        "ppo": (Ppo, _of_ppo(config)),
        "sft": (Sft, {}),
        "opd": (Opd, {"teacher": teaching.chosen, "hint": hint if teaching.hint else None}),
        "opsd": (FullVocabularyOpsd if keys.loss == "jsd" else Opd, {"hint": hint}),
        "agent_opsd": (AgentOpsd, {"hint": hint, "credit": credit}),
        "tempo": (Tempo, _of_tempo(config)),
    }
    return kinds[keys.name]


def _common(config: Config) -> Keys:
    keys, trainer, limit = config.algorithm, config.trainer, config.rollout.reply_tokens
    idle_steps = config.critic.warmup_steps if keys.name == "ppo" else 0
    steps, in_reward = config.run.steps - idle_steps, keys.kl_in == "reward"
    estimator = ("k1" if in_reward else "k3") if keys.kl_estimator == "auto" else keys.kl_estimator
    overlong = math.ceil(keys.overlong_share * limit)
    return {
        "updates": PolicyUpdates(
            PolicyLoss(_objective(keys), entropy_coef=keys.entropy_coef),
            keys.aggregation,
            keys.updates_per_batch,
            keys.epochs_per_batch,
            _correction(config),
            nominal_length=limit,
        ),
        "schedule": LrSchedule(
            trainer.lr, steps, trainer.warmup_steps, trainer.lr_schedule, trainer.min_lr
        ),
        "idle_steps": idle_steps,
        "kl": KlControl(keys.kl_coef, estimator, in_reward, keys.kl_target, keys.kl_horizon),
        "overlong": OverlongPenalty(overlong, limit) if overlong else None,
        "only_mixed_groups": keys.max_draws > 1,
    }


def _objective(keys: AlgorithmConfig) -> objectives.Objective:
    if ":" in keys.loss:
        return CustomObjective(_users(keys.loss, "algorithm.loss"))
    return {
        "ppo": objectives.Clipped(keys.clip_low, keys.clip_high, keys.dual_clip),
        "gspo": objectives.SequenceClipped(keys.clip_low, keys.clip_high, keys.dual_clip),
        "cispo": objectives.Cispo(keys.clip_low, keys.clip_high),
        "importance_sampling": objectives.ImportanceSampling(),
        "cross_entropy": objectives.CrossEntropy(),
        "jsd": objectives.Divergence(),
    }[keys.loss]


def _advantage(keys: AlgorithmConfig) -> Any:
    if keys.advantage:
        return CustomAdvantage(_users(keys.advantage, "algorithm.advantage"))
    return advantages.standardised if keys.divide_by_std else advantages.centred


def _correction(config: Config) -> Correction | None:
    keys, mode = config.correction, config.correction_mode
    if mode == "none" and keys.veto == "none":
        return None
    others = keys.model_dump(exclude={"mode", "veto_high"})
    return Correction(mode, veto_high=keys.veto_high or math.inf, **others)


def _of_ppo(config: Config) -> Keys:
    keys, critic = config.algorithm, config.critic
    loss = ClippedValueLoss(critic.value_clip)
    return {
        "critic_updates": CriticUpdates(
            loss, critic.lr, critic.updates_per_batch, critic.epochs_per_batch
        ),
        "gamma": keys.gamma,
        "policy_lambda": keys.gae_lambda,
        "critic_lambda": critic.gae_lambda,
        "adaptive_lambda_alpha": keys.adaptive_lambda_alpha,
    }


def _of_tempo(config: Config) -> Keys:
    keys = config.tempo
    return {
        "order": Order(keys.segment_turns, keys.value_samples, keys.critic_tokens, keys.max_return),
        "store": StateStore(keys.stored_states),
        "groups_per_step": config.rollout.tasks_per_step,
        "group_size": config.rollout.group_size,
        "fresh_share": keys.fresh_share,
        "warmup_steps": keys.warmup_steps,
        "seed": config.run.seed,
    }


def _custom_method(keys: AlgorithmConfig) -> type[GradientMethod]:
    kind = _users(keys.name, "algorithm.name")
    if (
        not (isinstance(kind, type) and issubclass(kind, GradientMethod))
        or kind.__abstractmethods__
    ):
        raise UserError(f"algorithm.name: {keys.name} must be a GradientMethod that has `estimate`")
    own = {f.name for f in dataclasses.fields(kind)} - set(GradientMethod.__dataclass_fields__)
    if unknown := keys.options.keys() - own:
        raise UserError(f"algorithm.options: {kind.__name__} has no field {min(unknown)}")
    return kind


def _users(path: str, key: str) -> Any:
    if not callable(found := load_named(path, key)):
        raise UserError(f"{key}: {path} is not a function")
    return found
