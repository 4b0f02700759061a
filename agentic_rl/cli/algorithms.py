"""From a config's keys to the method that they describe."""

import math

from agentic_rl.algorithms.correction import Correction
from agentic_rl.algorithms.critic import ClippedValueLoss, CriticUpdates
from agentic_rl.algorithms.grpo import Grpo
from agentic_rl.algorithms.losses import ClippedPolicyLoss
from agentic_rl.algorithms.ppo import Ppo
from agentic_rl.algorithms.reinforce import Reinforce
from agentic_rl.algorithms.schedule import LrSchedule
from agentic_rl.algorithms.updates import PolicyUpdates
from agentic_rl.config.schema import Config
from agentic_rl.core.algorithm import Algorithm
from agentic_rl.core.model import Roles


def build_algorithm(config: Config) -> Algorithm[Roles]:
    keys, critic, trainer = config.algorithm, config.critic, config.trainer
    idle_steps = critic.warmup_steps if keys.name == "ppo" else 0
    policy_steps = config.run.steps - idle_steps
    schedule = LrSchedule(
        trainer.lr, policy_steps, trainer.warmup_steps, trainer.lr_schedule, trainer.min_lr
    )
    if keys.name == "grpo":
        return Grpo(_updates(config), schedule, divide_by_std=keys.divide_by_std)
    if keys.name == "reinforce":
        return Reinforce(_updates(config), schedule)
    value_loss = ClippedValueLoss(critic.value_clip)
    return Ppo(
        _updates(config),
        schedule,
        idle_steps,
        critic_updates=CriticUpdates(
            value_loss, critic.lr, critic.updates_per_batch, critic.epochs_per_batch
        ),
        gamma=keys.gamma,
        policy_lambda=keys.gae_lambda,
        critic_lambda=critic.gae_lambda,
        adaptive_lambda_alpha=keys.adaptive_lambda_alpha,
    )


def _updates(config: Config) -> PolicyUpdates:
    keys = config.algorithm
    loss = ClippedPolicyLoss(
        keys.clip_low, keys.clip_high, keys.kl_coef, keys.kl_estimator, keys.entropy_coef
    )
    return PolicyUpdates(
        loss, keys.aggregation, keys.updates_per_batch, keys.epochs_per_batch, _correction(config)
    )


def _correction(config: Config) -> Correction | None:
    keys, mode = config.correction, config.correction_mode
    if mode == "none" and keys.veto == "none":
        return None
    others = keys.model_dump(exclude={"mode", "veto_high"})
    return Correction(mode, veto_high=keys.veto_high or math.inf, **others)
