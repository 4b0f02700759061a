"""Keys that are valid alone, and not together."""

from typing import TYPE_CHECKING

from agentic_rl.config.presets import GRPO_FAMILY, NEED_GROUPS, NEED_HINTS

if TYPE_CHECKING:
    from agentic_rl.config.schema import Config

Rules = dict[str, object]  # a complaint, and whether it applies


def conflicts(config: "Config") -> list[str]:
    rules = _of_the_run(config) | _of_the_trainer(config) | _of_the_stages(config)
    if not config.curriculum.stages:  # each stage has a config of its own
        rules |= _of_the_method(config)
    return [message for message, holds in rules.items() if holds]


def _of_the_run(config: "Config") -> Rules:
    rollout, trainer, correction = config.rollout, config.trainer, config.correction
    return {
        "rollout.min_new_tokens is more than rollout.max_new_tokens": (
            rollout.min_new_tokens > rollout.reply_tokens
        ),
        "cluster.address must be auto or HOST:PORT, with this command run on a node": (
            "://" in (config.cluster.address or "") or config.cluster.address in ("", "local")
        ),
        "run.dir must not be the folder of model.mcore_weights": (
            config.run.dir == config.model.mcore_weights
        ),
        "trainer.min_lr is more than trainer.lr": trainer.min_lr > trainer.lr,
        "cluster.max_staleness needs cluster.placement to be disaggregated": (
            config.cluster.max_staleness > 0 and config.cluster.placement == "colocated"
        ),
        "correction.low is not below correction.high": correction.low >= correction.high,
        "correction.veto needs a correction.veto_high above correction.veto_low": (
            correction.veto != "none" and (correction.veto_high or 0) <= correction.veto_low
        ),
    }


def _of_the_trainer(config: "Config") -> Rules:
    keys, is_hf = config.trainer, config.trainer.backend == "hf"
    splits = keys.tensor_parallel * keys.pipeline_parallel * keys.expert_parallel
    splits *= keys.context_parallel
    return {
        "trainer.lora_rank needs trainer.backend: hf": keys.lora_rank and not is_hf,
        "model.vision needs trainer.backend: hf": config.model.vision and not is_hf,
        "only the embedded sampler takes images, so model.vision cannot go with vLLM": (
            config.model.vision
            and (config.rollout.backend == "vllm" or config.rollout.tensor_parallel > 1)
        ),
        "the hf trainer splits a model by FSDP alone, so trainer.*_parallel must be 1": (
            is_hf and splits > 1
        ),
        "model.mcore_weights and run.export_mcore need trainer.backend: megatron": (
            is_hf and (config.model.mcore_weights or config.run.export_mcore)
        ),
    }


def _of_the_stages(config: "Config") -> Rules:
    stages = config.curriculum.stages
    names = {(stage.algorithm or config.algorithm).name for stage in stages}
    return {
        "curriculum.stages need tasks, so they cannot go with `serve` or rollout.replay": (
            stages and (config.is_served or config.rollout.replay)
        ),
        "training_free_grpo cannot have stages": (
            stages and (config.is_training_free or "training_free_grpo" in names)
        ),
        "tempo cannot be a stage": "tempo" in names,
    }


def _of_the_method(config: "Config") -> Rules:
    keys, rollout, teaching = config.algorithm, config.rollout, config.distillation
    name, episodes = keys.name, config.episodes_per_step
    return {
        f"rollout.group_size must be at least 2, as {name} compares a task's episodes": (
            rollout.group_size < 2 and (name in NEED_GROUPS or keys.max_draws > 1)
        ),
        f"algorithm.updates_per_batch is more than a step's {episodes} episodes": (
            keys.updates_per_batch > episodes
        ),
        f"{name} runs its own episodes, so it takes no rollout.replay": (
            name in ("training_free_grpo", "tempo") and rollout.replay
        ),
        f"{name} needs the weights that sampled, so cluster.max_staleness must be 0": (
            name in ("agent_opsd", "tempo") and config.cluster.max_staleness
        ),
        f"algorithm.max_draws above 1 drops groups by their rewards, which {name} cannot": (
            keys.max_draws > 1 and (name in ("sft", "tempo") or config.is_served)
        ),
        f"algorithm.advantage goes with {', '.join(GRPO_FAMILY)}, and not with {name}": (
            keys.advantage and name not in GRPO_FAMILY
        ),
        "algorithm.loss: jsd goes only with opsd": keys.loss == "jsd" and name != "opsd",
        "algorithm.kl_target needs an algorithm.kl_coef to start from": (
            keys.kl_target and not keys.kl_coef
        ),
        f"{name} has no use for rewards, so algorithm.kl_in must be loss": (
            name in ("sft", "opd", "opsd") and keys.kl_coef and keys.kl_in == "reward"
        ),
        f"{name} needs distillation.hint": name in NEED_HINTS and not teaching.hint,
        "opd needs distillation.teachers": name == "opd" and not teaching.teachers,
        f"the teacher must be named, as one of {', '.join(teaching.teachers)}": (
            name == "opd" and teaching.teachers and teaching.chosen not in teaching.teachers
        ),
        "agent.path is required": not (config.agent.path or config.is_served or name == "sft"),
    }
