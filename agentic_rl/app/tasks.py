"""Opening the data sets that a config names, and finding the prompts that cannot fit."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from agentic_rl.agents.messages import normalised
from agentic_rl.agents.policy import Policy
from agentic_rl.app.model_inputs import open_model_folder
from agentic_rl.compat.agentsdk.views import viewed
from agentic_rl.compat.mindspeed.tokenized import TokenizedTasks, column_files
from agentic_rl.config.paths import task_source
from agentic_rl.config.schema import Config
from agentic_rl.core.episode import Message, Task
from agentic_rl.data.config import USUAL_METRICS_COLUMN, set_specs
from agentic_rl.data.sampler import open_task_sampler
from agentic_rl.data.sets import TaskSets
from agentic_rl.data.shards import shard_files
from agentic_rl.data.store import derived
from agentic_rl.data.tasks import read_tasks
from agentic_rl.errors import UserError
from agentic_rl.hubs.config import HELD_OUT, TRAIN
from agentic_rl.hubs.tasks import hub_tasks
from agentic_rl.runtime.log import logger
from agentic_rl.runtime.run_record import recorded_revision
from agentic_rl.weights.tokenizer import read_tokenizer

_PROMPT_COLUMNS = ("prompt", "question", "problem")


def open_train_tasks(config: Config) -> TaskSets:
    data = config.data
    _check_held_out_apart(config)
    tasks = TaskSets([(spec, _open(spec.source, config)) for spec in set_specs(data.train)])
    if tasks:
        _require_column(
            "reward_model.reference_column", config.reward_model.reference_column, "", tasks
        )
        _require_column("data.prompt_column", data.prompt_column, "auto", tasks)
        if not data.eval:
            _require_column("data.metrics_by", data.metrics_by, USUAL_METRICS_COLUMN, tasks)
        open_task_sampler(data, tasks)  # so that a fault in the user's shows now
    return tasks


def open_eval_tasks(value: Any, config: Config) -> TaskSets:
    sets, count = [], config.data.max_eval_tasks
    for spec in set_specs(value):
        own = _open(spec.source, config)
        sets.append((spec, derived(own, islice(own, count), spec.source) if count else own))
    if tasks := TaskSets(sets):
        _require_column("data.metrics_by", config.data.metrics_by, USUAL_METRICS_COLUMN, tasks)
    return tasks


def _open(value: str, config: Config) -> Sequence[Task]:
    if value in (TRAIN, HELD_OUT):
        return hub_tasks(config.hub, value)
    source = task_source(value, config.data.hub)
    if not isinstance(source, Path):
        source = replace(source, revision=recorded_revision(config.run.dir, value))
    if not isinstance(source, Path) or source.is_file() or not column_files(source):
        return viewed(read_tasks(source, config.data.encoding), config.data.view, value)
    tokenizer = read_tokenizer(open_model_folder(config))
    tasks = TokenizedTasks(source, tokenizer, config.rollout.max_prompt_tokens)
    for doubt in tasks.doubts():
        logger.warning(f"{source}: {doubt}")
    return tasks


def _check_held_out_apart(config: Config) -> None:
    """A file may be named for both on purpose, but a glob or a folder takes one in by accident."""
    train, held_out = (
        {spec.source for spec in set_specs(value) if spec.source.startswith("/")}
        for value in (config.data.train, config.data.eval)
    )
    files = {file.resolve() for source in held_out - train for file in shard_files(Path(source))}
    for source in sorted(train - held_out):
        if both := files.intersection(map(Path.resolve, shard_files(Path(source)))):
            raise UserError(f"data.train: {source} and data.eval both take in {min(both)}")


def _require_column(key: str, column: str | None, usual: str, tasks: TaskSets) -> None:
    if column not in (None, usual) and not any(column in task for task in tasks):
        known = ", ".join(map(str, tasks[0]))
        raise UserError(f"{key}: no task of {tasks} has a {column}; the first has {known:.200}")


def find_too_long(tasks: TaskSets, config: Config, policy: Policy) -> frozenset[int]:
    """Returns the tasks whose prompt column alone is too long, whatever the agent adds to it."""
    if not config.samples_episodes or not (named := config.data.prompt_column):
        return frozenset()
    limit = min(
        config.rollout.max_prompt_tokens or policy.context_tokens, policy.context_tokens - 1
    )
    columns = _PROMPT_COLUMNS if named == "auto" else (named,)
    markup = _prompt_tokens(_as_messages("?"), policy)
    found = []
    for index, task in enumerate(tasks):
        messages = _as_messages(next((task[name] for name in columns if name in task), None))
        # A token holds at least a byte, so most rows need no tokenizing.
        most = sum(len(m["content"].encode(errors="replace")) + markup for m in messages)
        if most > limit and _prompt_tokens(messages, policy) > limit:
            found.append(index)
    _report(tasks, found, limit)
    return frozenset(found)


def _as_messages(value: Any) -> list[Message]:
    """Returns a prompt as a conversation, which is empty if it is no plain text or messages."""
    if isinstance(value, str):
        return [{"role": "user", "content": value}]
    is_chat = isinstance(value, list) and all(
        isinstance(m, dict) and "role" in m and isinstance(m.get("content"), str) for m in value
    )
    return value if is_chat else []


def _prompt_tokens(messages: list[Message], policy: Policy) -> int:
    text = "".join(message["content"] for message in messages)
    if policy.codec.tokenizer.chat_template:  # a plugin's model may have none
        # The agent may mend what the template refuses. If not, its episode fails with the cause.
        with suppress(ValueError, TemplateError):
            text = policy.template.render(normalised(messages), [])
    return len(policy.codec.encode(text.encode(errors="replace").decode(), continues=False))


def _report(tasks: TaskSets, too_long: list[int], limit: int) -> None:
    remedy = "rollout.max_prompt_tokens or max_context_tokens"
    firsts = {tasks.set_of(index): index for index in reversed(too_long)}
    for number, count in Counter(map(tasks.set_of, too_long)).items():
        spec, own = tasks.sets[number]
        problem = (
            f"{count:,} of the {len(own):,} prompts in {spec.source} have more than {limit:,} "
            f"tokens ({remedy}), the first being {tasks.place(firsts[number])}"
        )
        if count == len(own):
            raise UserError(f"{problem}. If the agent shortens them, set data.prompt_column=null")
        logger.warning(f"{problem}; they are left out")
