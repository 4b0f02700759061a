"""Opening all that a config names, so that a bad input is found before Ray starts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from agentic_rl.agents.loading import load_agent
from agentic_rl.config.paths import task_source
from agentic_rl.config.schema import Config
from agentic_rl.core.episode import Task
from agentic_rl.core.errors import UserError
from agentic_rl.data.store import derived
from agentic_rl.data.tasks import read_tasks
from agentic_rl.data.tokenized import TokenizedTasks, column_files
from agentic_rl.data.views import viewed
from agentic_rl.weights.architecture import read_architecture, read_tokenizer
from agentic_rl.weights.checkpoint.read import McoreCheckpoint
from agentic_rl.weights.hf_folder import WeightFiles
from agentic_rl.weights.hub import model_folder

_AUTO_CONTEXT_TOKENS = 32768  # the sampler's cache always has room for one whole context


@dataclass(frozen=True)
class Inputs:
    train_tasks: Sequence[Task]
    eval_tasks: Sequence[Task]
    agent_is_plugin: bool
    model_folder: Path
    mcore_weights: McoreCheckpoint | None  # to start from, in place of the folder's
    architecture: PreTrainedConfig
    context_tokens: int


def open_inputs(
    config: Config, warn: Callable[[str], None], *, downloads_weights: bool = True
) -> Inputs:
    """The model comes last, as it may need a long download."""
    train_tasks = _tasks(config.data.train, config, warn)
    eval_tasks = _tasks(config.data.eval, config, warn) if config.data.eval else []
    if config.data.eval and (count := config.data.max_eval_tasks):
        eval_tasks = derived(eval_tasks, islice(eval_tasks, count), config.data.eval)
    is_plugin = isinstance(load_agent(config.agent.path), type)
    has_weights = downloads_weights or Path(config.model.path).is_absolute()
    folder = open_model_folder(config, with_weights=has_weights)
    architecture = read_architecture(folder)
    is_readable = has_weights or config.model.mcore_weights
    start = _starting_weights(config, folder, architecture) if is_readable else None
    _tokenizer(folder, needs_template=not is_plugin)
    context = _context_tokens(config, architecture.max_position_embeddings)
    limit = "max_prompt_tokens" if config.rollout.max_prompt_tokens else "max_new_tokens"
    if is_plugin and getattr(config.rollout, limit) >= context:
        raise UserError(f"rollout.{limit} takes all of the {context} tokens in context")
    return Inputs(train_tasks, eval_tasks, is_plugin, folder, start, architecture, context)


def open_model_folder(config: Config, *, with_weights: bool = False) -> Path:
    try:
        return model_folder(config.model.path, config.model.hub, with_weights=with_weights)
    except UserError as error:
        raise UserError(f"model.path: {error}") from error


def _tasks(value: str, config: Config, warn: Callable[[str], None]) -> Sequence[Task]:
    source = task_source(value, config.data.hub)
    if not isinstance(source, Path) or source.is_file() or not column_files(source):
        return viewed(read_tasks(source, warn, config.data.encoding), config.data.view, value)
    tokenizer = _tokenizer(open_model_folder(config), needs_template=False)
    tasks = TokenizedTasks(source, tokenizer, config.rollout.max_prompt_tokens)
    for doubt in tasks.doubts():
        warn(f"{source}: {doubt}")
    return tasks


def _starting_weights(
    config: Config, folder: Path, architecture: PreTrainedConfig
) -> McoreCheckpoint | None:
    """None for the folder's own. Either way, every file's header is read."""
    if config.model.mcore_weights:
        return McoreCheckpoint(config.model.mcore_weights, architecture)
    WeightFiles(folder)
    return None


def _tokenizer(folder: Path, *, needs_template: bool) -> Any:
    tokenizer = read_tokenizer(folder)
    if tokenizer.eos_token is None:
        raise UserError(f"the tokenizer in {folder} has no end-of-sequence token")
    if needs_template and not tokenizer.chat_template:
        raise UserError(
            f"the tokenizer in {folder} has no chat template; use an instruction-tuned model, "
            "or add a chat_template.jinja to the folder"
        )
    return tokenizer


def _context_tokens(config: Config, model_limit: int) -> int:
    wanted = config.rollout.max_context_tokens
    if wanted == "auto":
        return min(model_limit, _AUTO_CONTEXT_TOKENS)
    if wanted > model_limit:
        raise UserError(f"rollout.max_context_tokens is {wanted}; the model allows {model_limit}")
    return wanted
