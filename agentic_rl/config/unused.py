"""Keys that were given a value which the run will not use."""

from agentic_rl.config.schema import Config, defaults


def unused_key_warnings(config: Config, *, agent_is_plugin: bool) -> list[str]:
    ignored = {}
    if not config.algorithm.kl_coef:
        ignored["algorithm.kl_coef is 0"] = ["algorithm.kl_estimator"]
    if config.trainer.lr_schedule == "constant":
        ignored["trainer.lr_schedule is constant"] = ["trainer.min_lr"]
    if config.data.eval is None:
        ignored["there is no data.eval"] = [
            "data.max_eval_tasks",
            "rollout.eval_samples",
            "rollout.eval_temperature",
        ]
    if agent_is_plugin:
        ignored["the agent is a plugin"] = [
            "rollout.workers",
            "rollout.max_episodes_per_worker",
            "model.chat_template_kwargs",
        ]
    else:
        ignored["the agent is not a plugin"] = ["agent.name", "agent.max_steps"]
    values, default = config.flat(), defaults()
    return [
        f"{key} has no effect, as {reason}"
        for reason, keys in ignored.items()
        for key in keys
        if values[key] != default[key]
    ]
