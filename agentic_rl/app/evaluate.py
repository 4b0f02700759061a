"""`agentic_rl eval`: scoring the agent with a checkpoint, a library or a remote model."""

import asyncio
import json
import uuid
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from rich.console import Console

from agentic_rl.agent_runners import Runner
from agentic_rl.agents.library import Lessons, library_file, read_library
from agentic_rl.app.in_process import Local, in_process
from agentic_rl.app.run_dir import check_writable
from agentic_rl.app.saved_model import SavedModel
from agentic_rl.app.start_model import as_folder, named_checkpoint
from agentic_rl.app.tasks import open_eval_tasks
from agentic_rl.cluster.reaper import reaping
from agentic_rl.config.paths import tasks_path
from agentic_rl.config.profiles import folder_name
from agentic_rl.config.schema import Config
from agentic_rl.core.episode import Group, Task
from agentic_rl.errors import UserError
from agentic_rl.loop.breakdown import Breakdown
from agentic_rl.loop.evaluation import evaluation_requests, run_held_out
from agentic_rl.loop.guards import Guards
from agentic_rl.loop.metrics import agent_metrics, episodes_of, held_out_by_role, miss_reward
from agentic_rl.loop.records import write_episodes
from agentic_rl.loop.scores import headline, paired_difference, scores
from agentic_rl.runtime.files import writing
from agentic_rl.runtime.log import logger
from agentic_rl.runtime.response_cache import CACHE_FILE, ResponseCache

FORMAT_VERSION = 1
_FIGURE = "{mean:.3f}  (95%: {low:.3f} to {high:.3f}, over {tasks} tasks)"
_DIFFERENCE = "{mean:+.3f}  (95%: {low:+.3f} to {high:+.3f}, paired over {tasks} tasks)"


@reaping()
def evaluate(config: Config, flags: Namespace) -> None:
    named = [tasks_path(value, Path.cwd()) for value in flags.data or ()]
    sets = open_eval_tasks(named or config.data.eval, config).sets
    data = {spec.source: tasks for spec, tasks in sets}
    if not data:
        raise UserError("there are no tasks to evaluate on; set data.eval, or give --data")
    if config.rollout.eval_samples > 1 and config.rollout.eval_temperature == 0:
        logger.warning("rollout.eval_temperature is 0, so a task's samples will all be alike")
    check_writable(config.run.dir)
    evaluator = _Evaluator(config, flags, _libraries(config, flags))
    evaluator.run(data)
    print(f"The results are added to {evaluator.history}")


def _libraries(config: Config, flags: Namespace) -> dict[Path | None, Lessons]:
    """Each that is to be scored, by its file."""
    if not (path := flags.library or (flags.compare and config.run.dir)):
        return {None: {}}
    chosen: dict[Path | None, Lessons] = {library_file(path).resolve(): read_library(path)}
    return {None: {}, **chosen} if flags.compare else chosen


@dataclass
class _Evaluator:
    config: Config
    flags: Namespace
    libraries: dict[Path | None, Lessons]
    library: Path | None = None  # the one in use
    checkpoint: SavedModel | None = None

    def __post_init__(self) -> None:
        self._guards = Guards(self.config.guards)

    @property
    def history(self) -> Path:
        model = self.config.model.path.removeprefix(f"{self.config.run.dir}/")
        return self.config.run.dir / "evaluations" / f"{folder_name(model)[-100:]}_stats.jsonl"

    def run(self, data: dict[str, Sequence[Task]]) -> None:
        config = self.config
        cache = ResponseCache(config.run.dir / CACHE_FILE) if config.calls_an_api else None
        lessons = (lambda: self.libraries[self.library]) if any(self.libraries) else None
        self.checkpoint = named_checkpoint(config, self.flags.checkpoint)
        with (
            as_folder(config, self.checkpoint, is_flag=bool(self.flags.checkpoint)) as own,
            in_process(own, lessons=lessons, cache=cache) as local,
        ):
            self.config = local.config.model_copy(update={"model": config.model})
            asyncio.run(self._score_each(local, data))

    async def _score_each(self, local: Local, data: dict[str, Sequence[Task]]) -> None:
        async with local.running() as runner:
            for source, tasks in data.items():
                await self._score(runner, source, tasks)

    async def _score(self, runner: Runner, source: str, tasks: Sequence[Task]) -> None:
        without = None
        for library in self.libraries:
            self.library = library
            groups = await self._groups(runner, tasks)
            record = self._record(source, groups)
            if without:
                record["difference"] = paired_difference(without, groups)
            add_to_history(self.history, record, groups)
            print(describe_scores(record), flush=True)
            self._guards.check_failures(episodes_of(groups), source)
            without = groups

    async def _groups(self, runner: Runner, tasks: Sequence[Task]) -> list[Group]:
        config, step = self.config, self.checkpoint.step if self.checkpoint else 0
        requests = evaluation_requests(tasks, config.rollout, config.run.seed)
        requests, together = [replace(r, step=step) for r in requests], config.agent.group_reward
        with Console(stderr=True).status(f"evaluating {len(tasks)} tasks"):
            return await run_held_out(requests, runner.run, grades_groups=bool(together))

    def _record(self, source: str, groups: list[Group]) -> dict[str, Any]:
        config, flags = self.config, self.flags
        figures, breakdown = scores(groups, flags.pass_reward), Breakdown(config.data.metrics_by)
        by = breakdown.held_out(groups, [None] * len(groups), miss := miss_reward(groups))
        by |= {f"eval/roles/{role}/reward": r for role, r in held_out_by_role(groups, miss).items()}
        return {
            "model": config.model.path,
            "checkpoint": str(self.checkpoint.folder) if self.checkpoint else None,
            "step": self.checkpoint.step if self.checkpoint else None,
            "experience_file": str(self.library) if self.library else None,
            "agent": config.agent.path,
            "settings": config.rollout.eval_sampling.as_json(),
            "seed": config.run.seed,
            "pass_reward": flags.pass_reward,
            "data": source,
            **headline(groups, figures, config.rollout.eval_samples),
            **figures,
            "agent_metrics": agent_metrics([e for group in groups for e in group.graded]),
            "reward_by": {
                key.removeprefix("eval/").removesuffix("/reward"): r for key, r in by.items()
            },
        }


def add_to_history(file: Path, record: dict[str, Any], groups: list[Group]) -> None:
    name = f"episodes/{uuid.uuid4().hex[:12]}.jsonl"
    write_episodes(file.parent / name, episodes_of(groups))
    now = datetime.now(timezone.utc).isoformat(timespec="seconds")
    line = json.dumps({"format": FORMAT_VERSION, "timestamp": now, **record, "episodes_file": name})
    with writing(file), file.open("ab", buffering=0) as history:  # one write, so none interleave
        history.write(line.encode() + b"\n")


def describe_scores(record: dict[str, Any]) -> str:
    causes = ", ".join(f"{count} {cause}" for cause, count in record["failed"].items())
    library = f", with {file}" if (file := record["experience_file"]) else ""
    failed = f"failed, so counted as {record['miss_reward']:g}: {causes}"
    lines = [
        f"{record['data']}{library}: {record['tasks']} tasks, {record['episodes']} episodes, "
        f"{record['truncated']} truncated, {failed if causes else 'none failed'}"
    ]
    figures = {"reward": record["reward"]} | {f"pass@{k}": v for k, v in record["pass_at"].items()}
    lines += (f"  {name:<10}{_FIGURE.format(**value)}" for name, value in figures.items())
    if causes and record["graded_reward"] is not None:
        lines.append(f"  reward without the failed episodes: {record['graded_reward']:.3f}")
    lines += (f"  part {name}: {value:.3f}" for name, value in record["reward_parts"].items())
    lines += (f"  {name}: {value:.3f}" for name, value in record["reward_by"].items())
    lines += (f"  agent/{name}: {value:.4g}" for name, value in record["agent_metrics"].items())
    if difference := record.get("difference"):
        doubt = ", which may be chance" * (difference["low"] <= 0 <= difference["high"])
        lines.append(f"The library changes the reward by {_DIFFERENCE.format(**difference)}{doubt}")
    return "\n".join(lines)
