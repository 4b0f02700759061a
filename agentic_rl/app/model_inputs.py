"""Opening the model that a config names, so that a bad one is found before Ray starts."""

from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import PreTrainedConfig

from agentic_rl.agents.conformance import prove_template, prove_tokenizer
from agentic_rl.agents.policy import Policy
from agentic_rl.agents.text import TextCodec
from agentic_rl.chat_models import PolicySettings
from agentic_rl.compat.mindspeed.checkpoint import McoreCheckpoint
from agentic_rl.config.schema import Config
from agentic_rl.core.chat_template import TemplateChoice
from agentic_rl.core.sampling import Sampler
from agentic_rl.devices.device import Device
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
from agentic_rl.weights.places import check_weights, require_family
from agentic_rl.weights.tokenizer import read_tokenizer, read_turn_ends

AUTO_CONTEXT_TOKENS = 32768  # the sampler's cache always has room for one whole context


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


def open_model(config: Config, *, is_plugin: bool, downloads_weights: bool) -> ModelInputs:
    """Opens and checks `model.path`.

    Without `downloads_weights`, a config and a tokenizer are enough.
    """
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


def check_folder_weights(config: Config, path: str, folder: Path, *, is_needed: bool) -> None:
    """Checks a model's weights by their files' headers.

    Weights that are not needed yet are checked if they are there.
    """
    is_local = Path(path).is_absolute()  # a hub's cache may hold half a download
    if not (is_needed or (is_local and has_weights(folder))):
        return
    files = WeightFiles(folder)
    check_weights(files)
    if _needs_family(config):  # which has no place for a tensor that transformers would skip
        require_family(files, family_of(read_config(folder)))
    if config.rollout.backend in SAMPLERS:
        SAMPLERS[config.rollout.backend].check_weights(files)


def _needs_family(config: Config) -> bool:
    return config.method.trains_weights and TRAINERS[config.trainer.backend].has_own_layers


def _template(config: Config, *, is_plugin: bool) -> TemplateChoice:
    """A plugin renders its own prompts, without our options."""
    file, kwargs = config.model.chat_template, config.model.chat_template_kwargs
    return TemplateChoice(read_template(file) if file else None, {} if is_plugin else kwargs)


def read_template(file: Path) -> str:
    try:
        text = file.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise UserError(f"model.chat_template: {file} cannot be read: {error}") from error
    if not text.strip():
        raise UserError(f"model.chat_template: {file} is empty")
    return text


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
        return min(trainable, AUTO_CONTEXT_TOKENS)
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


def model_dtype(config: Config, device: Device) -> torch.dtype:
    name = config.model.dtype
    return device.default_dtype if name == "auto" else getattr(torch, name)
