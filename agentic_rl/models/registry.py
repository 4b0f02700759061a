"""The model families, by the `model_type` in a model's config.json."""

from collections.abc import Iterable
from pathlib import Path

from transformers import PreTrainedConfig

from agentic_rl.errors import UserError
from agentic_rl.models.architecture import read_config
from agentic_rl.models.deepseek import DeepseekV3
from agentic_rl.models.delta_net import has_delta_net
from agentic_rl.models.family import ModelFamily
from agentic_rl.models.glm import Glm4Moe
from agentic_rl.models.qwen import Qwen2, Qwen3, Qwen3Moe
from agentic_rl.runtime.load_object import load_class

_BUILT_IN = (ModelFamily, Qwen2, Qwen3, Qwen3Moe, Glm4Moe, DeepseekV3)
_FAMILIES = {family.model_type: family for family in _BUILT_IN}


def register_families(paths: Iterable[str]) -> None:
    """Adds those of `model.families`. Each process that reads a model calls it first."""
    for path in paths:
        family = load_class(path, "model.families", ModelFamily)
        if "model_type" not in vars(family):
            raise UserError(f"model.families: {path} must set `model_type`, as in config.json")
        _FAMILIES[family.model_type] = family


def family_of(config: PreTrainedConfig) -> ModelFamily:
    return _FAMILIES[config.model_type](config)


def can_branch(config: PreTrainedConfig) -> bool:
    """Whether the model has a family, and so gives the same results over a prefix forest."""
    return not _why_unknown(config)


def trains_on_forest(config: PreTrainedConfig) -> bool:
    """Whether a trainer packs the model's rows and shares their prefixes."""
    return can_branch(config) or has_delta_net(config)


def read_architecture(folder: Path) -> PreTrainedConfig:
    """As `read_config`, but it refuses a model that no family's layers would compute exactly."""
    if problem := _why_unknown(config := read_config(folder)):
        raise UserError(f"{folder} {problem}")
    return config


def _why_unknown(config: PreTrainedConfig) -> str | None:
    if config.model_type not in _FAMILIES:
        return f"holds a {config.model_type} model; supported: {', '.join(_FAMILIES)}"
    used = [name for name, is_used in family_of(config).unsupported_features().items() if is_used]
    return f"uses {' and '.join(used)}, which our layers cannot compute" if used else None
