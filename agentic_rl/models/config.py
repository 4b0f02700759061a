"""The config's `model` section, and how a method asks for a model."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from agentic_rl.core.episode import POLICY
from agentic_rl.core.section import (
    IF_LOCAL,
    IF_PLUGIN,
    IF_REMOTE,
    NEEDS_SAMPLER,
    NEEDS_TRAINER,
    ImportPath,
    Names,
    OneOrSeveral,
    Resume,
    Section,
    UnusedIf,
    VariableName,
)
from agentic_rl.errors import UserError
from agentic_rl.runtime.hub import Hub

ToolFormatName = Literal[
    "auto", "hermes", "llama", "qwen_xml", "glm", "deepseek", "harmony", "mistral", "tags"
]


class ModelConfig(Section):
    path: Annotated[str, Names.MODEL, Resume.FIXED]
    hub: Hub = "huggingface"
    families: Annotated[tuple[ImportPath, ...], OneOrSeveral, Names.CODE] = ()
    mcore_weights: Annotated[Path | None, Names.FILE, Resume.FIXED, NEEDS_TRAINER] = None
    dtype: Annotated[Literal["auto", "float32", "bfloat16"], IF_REMOTE] = "auto"
    chat_template: Annotated[Path | None, Names.FILE, Resume.RESCORES, IF_REMOTE] = None
    chat_template_kwargs: Annotated[dict[str, Any], Resume.RESCORES, IF_PLUGIN, IF_REMOTE] = {}
    tool_format: Annotated[ToolFormatName, Resume.RESCORES, IF_PLUGIN, IF_REMOTE] = "auto"
    vision: Annotated[bool, Resume.RESCORES, NEEDS_TRAINER, NEEDS_SAMPLER] = False
    image_options: Annotated[dict[str, Any], Resume.RESCORES, UnusedIf("model.vision", False)] = {}
    base_url: Annotated[str | None, IF_LOCAL] = None
    api_key_env: Annotated[VariableName | None, Resume.OPERATIONAL, IF_LOCAL] = None
    extra_body: Annotated[dict[str, Any], Resume.RESCORES, IF_LOCAL] = {}
    profile: str | None = None


@dataclass(frozen=True)
class ModelSpec:
    """A model that a method needs beside the policy. It must have the policy's vocabulary."""

    path: str | None = None  # a folder or a hub name; None is the model that the run starts from
    trains: bool = False
    is_critic: bool = False  # it gives a value for each token, and no log-prob
    key: str = ""  # the config key that names `path`, for messages
    owner: str = POLICY  # the sampled model that it is or serves: the policy, or one of `roles`

    def __post_init__(self) -> None:
        if self.is_critic and not self.trains:
            raise UserError("a critic starts with a random head, so it needs trains=True")
