"""Keys that were given a value which the run will not use."""

from fnmatch import fnmatch

from pydantic_core import to_jsonable_python

from agentic_rl.config.schema import Config, defaults


def unused_keys(config: Config, *, agent_is_plugin: bool) -> list[tuple[str, str]]:
    """Each with the reason."""
    values, default = config.flat(), to_jsonable_python(defaults(), serialize_unknown=True)
    return [
        (key, reason)
        for holds, reason, patterns in _rules(config, agent_is_plugin)
        for key in values
        if holds and values[key] != default[key] and any(fnmatch(key, p) for p in patterns.split())
    ]


def _rules(config: Config, agent_is_plugin: bool) -> list[tuple[bool, str, str]]:
    """A condition, the same in words, and the keys that it makes idle."""
    algorithm, trainer = config.algorithm, config.trainer
    updates = algorithm.updates_per_batch * algorithm.epochs_per_batch
    is_ppo = algorithm.name == "ppo"
    return [
        (not algorithm.kl_coef, "algorithm.kl_coef is 0", "algorithm.kl_estimator"),
        (
            algorithm.name != "grpo",
            f"algorithm.name is {algorithm.name}",
            "algorithm.divide_by_std",
        ),
        (not is_ppo, "algorithm.name is not ppo", "critic.* algorithm.gamma algorithm.*lambda*"),
        (bool(algorithm.adaptive_lambda_alpha), "lambda is adaptive", "algorithm.gae_lambda"),
        (
            config.correction_mode == "none",
            "correction.mode is none",
            "correction.l* correction.high",
        ),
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
        (updates == 1, "a batch gets only one update", "algorithm.clip_*"),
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
            "model.base_url model.api* api.*",
        ),
        (
            config.rollout.backend == "remote",
            "the model is remote",
            "rollout.top_k rollout.min_* rollout.max_context_tokens "
            "model.dtype model.*template* model.tool*",
        ),
        (not config.is_training_free, "algorithm.name is not training_free_grpo", "library.*"),
        (
            config.is_training_free,
            "no weights are trained",
            "trainer.* correction.* algorithm.[!n]* cluster.[!d]* "
            "rollout.workers run.save_every run.export*",
        ),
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
