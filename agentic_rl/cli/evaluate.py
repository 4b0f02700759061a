"""`agentic_rl eval`: scoring the agent with a checkpoint or a remote model."""

import asyncio
import json
import uuid
from argparse import Namespace
from collections.abc import Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from rich.console import Console

from agentic_rl.cli.in_process import Local, in_process
from agentic_rl.cli.inputs import open_eval_tasks
from agentic_rl.cli.messages import warn
from agentic_rl.cli.run_dir import check_writable
from agentic_rl.cli.settings import evaluation_settings
from agentic_rl.cluster.reaper import reaping
from agentic_rl.config.paths import tasks_path
from agentic_rl.config.schema import Config
from agentic_rl.core.episode import Group, Task
from agentic_rl.core.errors import UserError
from agentic_rl.loop.evaluation import evaluation_requests
from agentic_rl.loop.files import writing
from agentic_rl.loop.guards import Guards
from agentic_rl.loop.metrics import episodes_of
from agentic_rl.loop.records import write_episodes
from agentic_rl.loop.scores import scores

_HISTORY_FORMAT = 1


@reaping()
def evaluate(config: Config, flags: Namespace) -> None:
    named = [tasks_path(value, Path.cwd()) for value in flags.data or ()]
    sources = filter(None, named or [config.data.eval or ""])
    data = {source: open_eval_tasks(source, config, warn) for source in sources}
    if not data:
        raise UserError("there are no tasks to evaluate on; set data.eval, or give --data")
    if config.rollout.eval_samples > 1 and not config.rollout.eval_temperature:
        warn("rollout.eval_temperature is 0, so a task's samples will all be alike")
    check_writable(config.run.dir)
    with in_process(config, flags.checkpoint) as local:
        asyncio.run(_evaluate_each(local, data, config, flags))
    print(f"The results are added to {config.run.dir / 'evaluations/history.jsonl'}")


async def _evaluate_each(
    local: Local, data: dict[str, Sequence[Task]], config: Config, flags: Namespace
) -> None:
    guards, settings = (
        Guards(config.guards.max_failure_rate, 0.0, warn),
        evaluation_settings(config),
    )
    for source, tasks in data.items():
        requests = evaluation_requests(
            tasks, config.rollout.eval_samples, settings, config.run.seed
        )
        with Console(stderr=True).status(f"evaluating {len(tasks)} tasks"):
            groups = await local.runner.run(requests)
        record = _origin(config, flags) | {"data": source} | scores(groups, flags.pass_reward)
        _save(record, groups, config.run.dir / "evaluations")
        print(_described(record), flush=True)
        guards.check_failures(episodes_of(groups), source)


def _origin(config: Config, flags: Namespace) -> dict[str, Any]:
    return {
        "format": _HISTORY_FORMAT,
        "time": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "model": config.model.path,
        "checkpoint": str(flags.checkpoint.resolve()) if flags.checkpoint else None,
        "agent": config.agent.path,
        "settings": vars(evaluation_settings(config)),
        "seed": config.run.seed,
        "pass_reward": flags.pass_reward,
    }


def _save(record: dict[str, Any], groups: list[Group], folder: Path) -> None:
    name, history = f"{uuid.uuid4().hex[:12]}.jsonl", folder / "history.jsonl"
    write_episodes(folder / name, episodes_of(groups))
    with writing(history), history.open("ab", buffering=0) as file:  # one write, so none interleave
        file.write(json.dumps(record | {"episodes_file": name}).encode() + b"\n")


def _described(record: dict[str, Any]) -> str:
    causes = ", ".join(f"{count} {cause}" for cause, count in record["failed"].items())
    lines = [
        f"{record['data']}: {record['tasks']} tasks, {record['episodes']} episodes, "
        f"{record['truncated']} truncated, {f'left out: {causes}' if causes else 'none failed'}"
    ]
    figures = {"reward": record["reward"]} | {f"pass@{k}": v for k, v in record["pass_at"].items()}
    for name, figure in figures.items():
        if figure:
            line = "{mean:.3f}  (95%: {low:.3f} to {high:.3f}, over {tasks} tasks)"
            lines.append(f"  {name:<10}{line.format(**figure)}")
    lines += (f"  part {name}: {value:.3f}" for name, value in record["reward_parts"].items())
    return "\n".join(lines)
