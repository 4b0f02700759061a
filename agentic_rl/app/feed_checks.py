"""What a run's source of episodes needs, checked before anything starts."""

import os
from pathlib import Path

from agentic_rl.config.schema import Config
from agentic_rl.errors import UserError
from agentic_rl.loop.replay import replay_files


def check_feed(config: Config) -> None:
    if config.rollout.backend == "remote":
        raise UserError(
            "a remote model's weights cannot be trained; it is for `eval`, `rollout` and "
            "algorithm.name: training_free_grpo"
        )
    if config.is_served:
        service_key(config)
    if config.rollout.replay:
        _check_replay(config.rollout.replay, config)


def _check_replay(source: Path, config: Config) -> None:
    files, run = replay_files(source), config.run
    if any(file.parent in (run.dir / "episodes", run.dir / "eval") for file in files):
        raise UserError(f"rollout.replay: this run would overwrite {source}; change run.dir")
    if len(files) < run.steps:
        raise UserError(
            f"rollout.replay: {source} has the episodes of {len(files)} step(s), and run.steps is "
            f"{run.steps}"
        )


def service_key(config: Config) -> str:
    if not (key := os.environ.get(config.serve.api_key_env, "").strip()):
        raise UserError(
            f"put the key that callers must send in the variable {config.serve.api_key_env}"
        )
    return key
