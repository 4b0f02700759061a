"""Opening and checking the model that `reward_model.path` names."""

from pathlib import Path

from transformers import PreTrainedConfig

from agentic_rl.app.model_inputs import model_dtype
from agentic_rl.chat_models import PolicySettings
from agentic_rl.config.schema import Config
from agentic_rl.core.chat_template import TemplateChoice
from agentic_rl.devices.device import Device
from agentic_rl.errors import UserError
from agentic_rl.models.architecture import read_any_config, read_config
from agentic_rl.models.config import ModelConfig
from agentic_rl.models.context import trainable_context
from agentic_rl.reward_model.config import RewardModelConfig
from agentic_rl.reward_model.model import RewardModelSettings
from agentic_rl.runtime.run_record import recorded_revision
from agentic_rl.samplers.backend import SamplerSettings
from agentic_rl.weights.hf_folder import WeightFiles
from agentic_rl.weights.hub import model_folder
from agentic_rl.weights.tokenizer import read_tokenizer

_INSTRUCTION_TOKENS = 1024


def reward_model_settings(
    config: Config, device: Device, episode_tokens: int, *, sleeps: bool, with_weights: bool = True
) -> RewardModelSettings | None:
    """`config` has its sampler chosen, which also runs a generative reward model."""
    if not (path := (keys := config.reward_model).path):
        return None
    try:
        revision = recorded_revision(config.run.dir, path)
        folder = model_folder(path, config.model.hub, with_weights=with_weights, revision=revision)
        _check(folder, architecture := read_any_config(folder), keys)
    except UserError as error:
        raise UserError(f"reward_model.path: {error}") from error
    language = architecture.get_text_config()
    tokens = trainable_context(language)
    if keys.rubric:  # its cache has room for a whole context; JSON makes an episode longer
        tokens = min(
            tokens,
            2 * episode_tokens
            + len(keys.rubric.encode())
            + _INSTRUCTION_TOKENS
            + keys.max_new_tokens,
        )
    own = {"tensor_parallel": keys.tensor_parallel, "expert_parallel": 1, "engine_options": {}}
    rollout = config.rollout.model_copy(update=own)
    text = PolicySettings(ModelConfig(path=path), tokens, language.vocab_size, TemplateChoice())
    dtype = model_dtype(config, device)
    engine = SamplerSettings(rollout, device, dtype, tokens, sleeps, families=config.model.families)
    if keys.rubric:
        engine.backend.check_model(language, device)
        if with_weights:
            engine.backend.check_weights(WeightFiles(folder))
        if keys.tensor_parallel > 1 and not engine.backend.uses("rollout.tensor_parallel"):
            raise UserError(
                f"reward_model.tensor_parallel cannot go with the {rollout.backend} sampler"
            )
    return RewardModelSettings(keys, folder, text, engine)


def _check(folder: Path, architecture: PreTrainedConfig, keys: RewardModelConfig) -> None:
    kind = next(iter(architecture.architectures or ()), architecture.model_type)
    is_scoring = kind.endswith("ForSequenceClassification")
    if is_scoring and keys.rubric:
        raise UserError(f"a {kind} gives a number and reads no rubric; remove reward_model.rubric")
    if is_scoring and architecture.num_labels != 1:
        raise UserError(f"it gives {architecture.num_labels} numbers, and a reward is one")
    if not is_scoring:
        read_config(folder)  # which refuses any other kind of head
    if not is_scoring and not keys.rubric:
        raise UserError(f"a {kind} writes its verdicts, so it needs a reward_model.rubric")
    if not read_tokenizer(folder).chat_template:
        raise UserError(f"the tokenizer in {folder} has no chat template")
