"""Opening all that a config names, so that a bad input is found before Ray starts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from transformers import PreTrainedConfig

from agentic_rl.agent_runners import PolicySettings, load_agent
from agentic_rl.agents.conformance import prove_template, prove_tokenizer
from agentic_rl.agents.external import BlockingAgent, CommandAgent
from agentic_rl.agents.function import Agent
from agentic_rl.agents.policy import Policy
from agentic_rl.agents.text import TextCodec
from agentic_rl.compat.agentsdk.api import BaseEngineWrapper
from agentic_rl.compat.agentsdk.views import viewed
from agentic_rl.compat.mindspeed.checkpoint import McoreCheckpoint
from agentic_rl.compat.mindspeed.tokenized import TokenizedTasks, column_files
from agentic_rl.config.paths import task_source
from agentic_rl.config.schema import Config
from agentic_rl.core.chat_template import TemplateChoice
from agentic_rl.core.episode import Task
from agentic_rl.core.sampling import Sampler
from agentic_rl.data.store import derived
from agentic_rl.data.tasks import read_tasks
from agentic_rl.errors import UserError
from agentic_rl.models.architecture import has_vision, read_config
from agentic_rl.models.config import ModelConfig
from agentic_rl.models.context import context_limit, trainable_context
from agentic_rl.models.registry import family_of, read_architecture, register_families
from agentic_rl.runtime.log import logger
from agentic_rl.runtime.run_record import recorded_revision
from agentic_rl.samplers.config import SAMPLERS
from agentic_rl.trainers.config import TRAINERS
from agentic_rl.weights.hf_folder import WeightFiles, has_weights
from agentic_rl.weights.hub import model_folder
from agentic_rl.weights.images import ImageProcessor
from agentic_rl.weights.places import check_weights
from agentic_rl.weights.tokenizer import read_tokenizer, read_turn_ends

_AUTO_CONTEXT_TOKENS = 32768  # the sampler's cache always has room for one whole context


@dataclass(frozen=True)
class ModelInputs:
    config: ModelConfig
    folder: Path
    mcore_weights: McoreCheckpoint | None  # to start from, in place of the folder's
    architecture: PreTrainedConfig  # of the language model, where there is also vision
    context_tokens: int
    template: TemplateChoice

    @property
    def policy_settings(self) -> PolicySettings:
        vocabulary = self.architecture.vocab_size
        return PolicySettings(self.config, self.context_tokens, vocabulary, self.template)

    def policy(self, sampler: Sampler) -> Policy:
        return self.policy_settings.open(self.folder, sampler)


@dataclass(frozen=True)
class Inputs:
    train_tasks: Sequence[Task]
    eval_tasks: Sequence[Task]
    agent_is_plugin: bool
    model: ModelInputs


def open_inputs(config: Config, *, downloads_weights: bool = True) -> Inputs:
    """The model comes last, as it may need a long download."""
    data = config.data
    if data.eval and not config.agent.path:
        raise UserError("data.eval needs an agent.path")
    train_tasks = open_tasks(data.train, config) if data.train else []
    eval_tasks = open_eval_tasks(data.eval, config) if data.eval else []
    is_plugin = bool(config.agent.path) and isinstance(open_agent(config), type)
    model = open_model(config, is_plugin=is_plugin, downloads_weights=downloads_weights)
    return Inputs(train_tasks, eval_tasks, is_plugin, model)


def open_agent(config: Config) -> Agent | type[BaseEngineWrapper]:
    agent = load_agent(config.agent.path)
    if isinstance(agent, BlockingAgent | CommandAgent) and not config.gateway.enabled:
        raise UserError(
            f"agent.path: {config.agent.path} must be `async def solve(task, chat)`, or else "
            "call the model over HTTP, which needs gateway.enabled: true"
        )
    return agent


def open_model(config: Config, *, is_plugin: bool, downloads_weights: bool) -> ModelInputs:
    """Without `downloads_weights`, a config and a tokenizer are enough."""
    folder = open_model_folder(config, with_weights=downloads_weights)
    architecture = open_architecture(config, folder)
    if config.model.vision:
        _check_vision(folder)
    start = None
    if config.model.mcore_weights:
        start = McoreCheckpoint(config.model.mcore_weights, architecture)
    else:
        check_folder_weights(config, config.model.path, folder, is_needed=downloads_weights)
    template = _template(config, is_plugin=is_plugin)
    codec = _open_codec(folder, template, architecture.vocab_size, is_plugin=is_plugin)
    prove_tokenizer(codec)
    if not is_plugin:
        prove_template(codec, config.model.tool_format)
    context = _context_tokens(config, architecture)
    limit = "max_prompt_tokens" if config.rollout.max_prompt_tokens else "max_new_tokens"
    if is_plugin and getattr(config.with_reply_limit(context).rollout, limit) >= context:
        raise UserError(f"rollout.{limit} takes all of the {context} tokens in context")
    return ModelInputs(config.model, folder, start, architecture, context, template)


def open_architecture(config: Config, folder: Path) -> PreTrainedConfig:
    architecture = read_config(folder)
    try:
        return (
            read_architecture(folder) if _needs_family(config) else architecture.get_text_config()
        )
    except UserError as error:
        others = TRAINERS.names_of(lambda backend: not backend.has_own_layers)
        raise UserError(f"{error}; trainer.backend: {others} can train it") from None


def _check_vision(folder: Path) -> None:
    if not has_vision(read_config(folder)) or ImageProcessor(folder).mark_id is None:
        raise UserError(f"model.vision: the model in {folder} takes no images")


def open_model_folder(config: Config, *, with_weights: bool = False) -> Path:
    register_families(config.model.families)
    path, hub = config.model.path, config.model.hub
    revision = recorded_revision(config.run.dir, path)
    try:
        return model_folder(path, hub, with_weights=with_weights, revision=revision)
    except UserError as error:
        raise UserError(f"model.path: {error}") from error


def open_eval_tasks(value: str, config: Config) -> Sequence[Task]:
    tasks, count = open_tasks(value, config), config.data.max_eval_tasks
    return derived(tasks, islice(tasks, count), value) if count else tasks


def open_tasks(value: str, config: Config) -> Sequence[Task]:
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


def check_folder_weights(config: Config, path: str, folder: Path, *, is_needed: bool) -> None:
    """From the files' headers. Weights that are not needed yet are checked if they are there."""
    is_local = Path(path).is_absolute()  # a hub's cache may hold half a download
    if not (is_needed or (is_local and has_weights(folder))):
        return
    files = WeightFiles(folder)
    check_weights(files)
    if _needs_family(config):  # which has no place for a tensor that transformers would skip
        files.require_exactly(set(family_of(read_config(folder)).hf_shapes()))
    if config.rollout.backend in SAMPLERS:
        SAMPLERS[config.rollout.backend].check_weights(files)


def _needs_family(config: Config) -> bool:
    return config.method.trains_weights and TRAINERS[config.trainer.backend].has_own_layers


def _template(config: Config, *, is_plugin: bool) -> TemplateChoice:
    """A plugin renders its own prompts, without our options."""
    file, kwargs = config.model.chat_template, config.model.chat_template_kwargs
    try:
        text = file.read_text("utf-8-sig") if file else None
    except (OSError, UnicodeError) as error:
        raise UserError(f"model.chat_template: {file} cannot be read: {error}") from error
    if text is not None and not text.strip():
        raise UserError(f"model.chat_template: {file} is empty")
    return TemplateChoice(text, {} if is_plugin else kwargs)


def _open_codec(
    folder: Path, template: TemplateChoice, vocabulary: int, *, is_plugin: bool
) -> TextCodec:
    tokenizer = read_tokenizer(folder, template.text)
    ends = read_turn_ends(folder, tokenizer, template.kwargs)
    if (last := max(ends.ids)) >= vocabulary:
        raise UserError(f"in {folder}, id {last} ends a turn, but the model has {vocabulary} ids")
    if not is_plugin and not tokenizer.chat_template:
        raise UserError(
            f"the tokenizer in {folder} has no chat template; use an instruction-tuned model, "
            "or give it one with model.chat_template"
        )
    if ends.missing_token and not is_plugin:
        problem = (
            f"the chat template ends a turn with {ends.missing_token}, which is no token in "
            f"{folder}, so sampling cannot stop there. End its turns with {tokenizer.eos_token}"
        )
        if template.text:
            raise UserError(f"model.chat_template: {problem}")
        logger.warning(problem)  # the folder's own model may write an EOS after it
    return TextCodec(tokenizer, ends.ids, template.kwargs)


def _context_tokens(config: Config, architecture: PreTrainedConfig) -> int:
    wanted = config.rollout.max_context_tokens
    limit, trainable = context_limit(architecture), trainable_context(architecture)
    if wanted == "auto":
        return min(trainable, _AUTO_CONTEXT_TOKENS)
    if wanted > limit:
        raise UserError(
            f"rollout.max_context_tokens is {wanted}; the model allows {limit}, by "
            "max_position_embeddings and any RoPE scaling in its config.json"
        )
    if wanted > trainable:
        raise UserError(
            f"rollout.max_context_tokens is {wanted}, but past {trainable} tokens this model's "
            "rotary frequencies change with the batch, so trainer and sampler would disagree"
        )
    return wanted
