"""Opening all that a config names, so that a bad input is found before Ray starts."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from transformers import AutoTokenizer, PreTrainedConfig

from agentic_rl.agents.loading import load_agent
from agentic_rl.config.paths import task_source
from agentic_rl.config.schema import Config
from agentic_rl.core.episode import Task
from agentic_rl.core.errors import UserError
from agentic_rl.data.tasks import read_tasks
from agentic_rl.weights.architecture import read_architecture
from agentic_rl.weights.hf_folder import WeightFiles
from agentic_rl.weights.hub import model_folder

_AUTO_CONTEXT_TOKENS = 32768  # the sampler's cache always has room for one whole context


@dataclass(frozen=True)
class Inputs:
    train_tasks: Sequence[Task]
    eval_tasks: Sequence[Task]
    agent_is_plugin: bool
    model_folder: Path
    architecture: PreTrainedConfig
    context_tokens: int


def open_inputs(config: Config) -> Inputs:
    """The model comes last, as it may need a long download."""
    train_tasks = read_tasks(task_source(config.data.train))
    eval_tasks = read_tasks(task_source(config.data.eval)) if config.data.eval else []
    eval_tasks = list(islice(eval_tasks, config.data.max_eval_tasks))
    is_plugin = isinstance(load_agent(config.agent.path), type)
    try:
        folder = model_folder(config.model.path)
    except UserError as error:
        raise UserError(f"model.path: {error}") from error
    architecture = read_architecture(folder)
    WeightFiles(folder)  # reads every file's header
    _check_tokenizer(folder, needs_template=not is_plugin)
    context = _context_tokens(config, architecture.max_position_embeddings)
    if is_plugin and config.rollout.max_new_tokens >= context:
        raise UserError(f"rollout.max_new_tokens leaves a prompt none of the {context} in context")
    return Inputs(train_tasks, eval_tasks, is_plugin, folder, architecture, context)


def _check_tokenizer(folder: Path, *, needs_template: bool) -> None:
    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise UserError(f"the tokenizer in {folder} cannot be read: {error}") from error
    if tokenizer.eos_token is None:
        raise UserError(f"the tokenizer in {folder} has no end-of-sequence token")
    if needs_template and not tokenizer.chat_template:
        raise UserError(
            f"the tokenizer in {folder} has no chat template; use an instruction-tuned model, "
            "or add a chat_template.jinja to the folder"
        )


def _context_tokens(config: Config, model_limit: int) -> int:
    wanted = config.rollout.max_context_tokens
    if wanted == "auto":
        return min(model_limit, _AUTO_CONTEXT_TOKENS)
    if wanted > model_limit:
        raise UserError(f"rollout.max_context_tokens is {wanted}; the model allows {model_limit}")
    return wanted
