"""Keys that were given a value which the run will not use."""

from fnmatch import fnmatch

from pydantic_core import to_jsonable_python

from agentic_rl.config.presets import GRPO_FAMILY, NEED_HINTS, PRESETS
from agentic_rl.config.schema import Config, defaults
from agentic_rl.runtime.log import logger


def warn_of_unused_keys(config: Config, *, agent_is_plugin: bool) -> None:
    for key, reason in unused_keys(config, agent_is_plugin=agent_is_plugin):
        logger.warning(f"{key} has no effect, as {reason}")


def unused_keys(config: Config, *, agent_is_plugin: bool) -> list[tuple[str, str]]:
    """Each with the reason."""
    stages = [_unused_in(stage, agent_is_plugin) for stage in config.stage_configs()]
    # A stage's own `algorithm` is for it alone; any other key may serve another stage.
    found = {key: reason for own in stages for key, reason in own.items()}
    is_own = any(stage.algorithm for stage in config.curriculum.stages)
    return [
        (key, reason)
        for key, reason in found.items()
        if all(key in own for own in stages) or (is_own and key.startswith("algorithm."))
    ]


def _unused_in(config: Config, agent_is_plugin: bool) -> dict[str, str]:
    values, default = config.flat(), to_jsonable_python(defaults(), serialize_unknown=True)
    default |= {f"algorithm.{k}": v for k, v in PRESETS.get(config.algorithm.name, {}).items()}
    return {
        key: reason
        for holds, reason, patterns in _method_rules(config) + _rules(config, agent_is_plugin)
        for key in values
        if holds and values[key] != default[key] and any(fnmatch(key, p) for p in patterns.split())
    }


def _method_rules(config: Config) -> list[tuple[bool, str, str]]:
    keys, name = config.algorithm, config.algorithm.name
    users = {
        "algorithm.divide_by_std": GRPO_FAMILY,
        "critic.* algorithm.*lambda*": ("ppo",),
        "algorithm.gamma": ("ppo", "reinforce_pp"),
        "sft.*": ("sft",),
        "distillation.teacher*": ("opd",),
        "distillation.hint": ("opd", *NEED_HINTS),
        "distillation.turn_*": ("agent_opsd",),
        "tempo.*": ("tempo",),
        "library.*": ("training_free_grpo",),
    }
    return [
        *((name not in names, f"algorithm.name is {name}", own) for own, names in users.items()),
        (":" not in name, "the method is not your own", "algorithm.options"),
        (bool(keys.advantage), "the advantage is your own", "algorithm.divide_by_std"),
        (name in ("sft", "opd", "opsd"), f"{name} uses no reward", "algorithm.overlong_share"),
        (config.is_given, "each row is one episode", "rollout.group_size"),
        (not keys.kl_coef, "algorithm.kl_coef is 0", "algorithm.kl_*"),
        (not keys.kl_target, "there is no algorithm.kl_target", "algorithm.kl_horizon"),
        (keys.loss not in ("ppo", "gspo"), f"the loss is {keys.loss}", "algorithm.dual_clip"),
        (keys.loss not in ("ppo", "gspo", "cispo"), f"the loss is {keys.loss}", "algorithm.clip_*"),
        (
            keys.updates_per_batch * keys.epochs_per_batch == 1,
            "a batch gets only one update",
            "algorithm.*clip*",
        ),
        (bool(keys.adaptive_lambda_alpha), "lambda is adaptive", "algorithm.gae_lambda"),
    ]


def _rules(config: Config, agent_is_plugin: bool) -> list[tuple[bool, str, str]]:
    """A condition, the same in words, and the keys that it makes idle."""
    trainer = config.trainer
    return [
        (
            config.correction_mode == "none",
            "correction.mode is none",
            "correction.l* correction.high",
        ),
        (not trainer.lora_rank, "there is no trainer.lora_rank", "trainer.lora_*"),
        (not config.model.vision, "model.vision is false", "model.image_options"),
        (config.correction.veto == "none", "correction.veto is none", "correction.veto_*"),
        (trainer.lr_schedule == "constant", "trainer.lr_schedule is constant", "trainer.min_lr"),
        (trainer.tensor_parallel == 1, "trainer.tensor_parallel is 1", "trainer.sequence_parallel"),
        (config.correction.veto == "kl3", "correction.veto is kl3", "correction.veto_low"),
        (
            config.rollout.backend == "embedded",
            "the sampler is the embedded one",
            "rollout.sleep_level rollout.memory_fraction rollout.capture_graphs",
        ),
        (
            config.cluster.placement == "disaggregated",
            "cluster.placement is disaggregated",
            "rollout.sleep_level trainer.offload cluster.sync_via_host",
        ),
        (not config.data.eval, "there is no data.eval", "data.max_eval_tasks *.eval_*"),
        (
            agent_is_plugin,
            "the agent is a plugin",
            "rollout.*worker* model.chat_template_kwargs model.tool_format gateway.*",
        ),
        (not config.gateway.enabled, "gateway.enabled is false", "gateway.*"),
        (
            config.rollout.backend != "remote",
            "the model is not remote",
            "model.base_url model.extra_body model.api* api.*",
        ),
        (
            config.rollout.backend == "remote",
            "the model is remote",
            "rollout.top_k rollout.min_* rollout.max_context_tokens rollout.share_prefixes "
            "model.dtype model.*template* model.tool*",
        ),
        (
            config.is_training_free,
            "no weights are trained",
            "trainer.[!b]* correction.* algorithm.[!n]* cluster.[!d]* "
            "rollout.workers run.save_every run.export* run.profile_step",
        ),
        (
            (config.run.profile_step or 0) > config.run.steps,
            "the run ends before that step",
            "run.profile_step",
        ),
        (not config.cluster.address, "there is no cluster.address", "cluster.send_*"),
        (not config.trackers.use, "trackers.use is empty", "trackers.*"),
        (not config.is_served, "the command is not `serve`", "serve.*"),
        (
            config.is_served or bool(config.rollout.replay),
            "no task is sampled for training",
            "rollout.tasks_per_step rollout.group_size cluster.max_staleness data.shuffle",
        ),
        (
            not agent_is_plugin,
            "the agent is not a plugin",
            "agent.name agent.max_steps agent.stepwise",
        ),
    ]
