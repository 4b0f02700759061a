"""Settings from which any process can open a model for an agent to talk to."""

from dataclasses import dataclass
from pathlib import Path

from agentic_rl.agents.dialogue import ChatModel
from agentic_rl.agents.images import Vision
from agentic_rl.agents.policy import Policy
from agentic_rl.agents.text import TextCodec
from agentic_rl.core.chat_template import TemplateChoice
from agentic_rl.core.sampling import Sample, Sampler, SampleRequest
from agentic_rl.errors import UserError
from agentic_rl.models.config import ModelConfig
from agentic_rl.services.api import Api, ApiSettings
from agentic_rl.services.pacing import ApiConfig
from agentic_rl.services.providers import Endpoint
from agentic_rl.weights.images import ImageProcessor
from agentic_rl.weights.tokenizer import read_tokenizer, read_turn_ends

# Fields of an API's request that would silently override a config key.
_KEYS = {
    "temperature": "rollout.temperature and rollout.eval_temperature",
    "max_tokens": "rollout.max_new_tokens",
    "max_completion_tokens": "rollout.max_new_tokens",
}


@dataclass(frozen=True)
class PolicySettings:
    """What a process needs to make a `Policy` of a sampler."""

    config: ModelConfig
    context_tokens: int
    vocabulary_size: int
    template: TemplateChoice

    def open(self, folder: Path, sampler: Sampler) -> Policy:
        keys, options = self.config, self.template.kwargs
        tokenizer = read_tokenizer(folder, self.template.text)
        codec = TextCodec(tokenizer, read_turn_ends(folder, tokenizer, options).ids, options)
        vision = Vision(ImageProcessor(folder), keys.image_options) if keys.vision else None
        return Policy(
            sampler, codec, self.context_tokens, self.vocabulary_size, keys.tool_format, vision
        )


@dataclass(frozen=True)
class LocalModelSettings:
    """What a process needs to talk to a local model of `roles.models`."""

    folder: Path
    settings: PolicySettings

    def open(self, sampler: Sampler) -> ChatModel:
        return self.settings.open(self.folder, sampler)


@dataclass(frozen=True)
class RemoteModelSettings:
    """What a process needs to talk to one of `roles.models` that is behind an API.

    Each process reads the key itself, and so can hide it.
    """

    config: ModelConfig
    limits: ApiConfig

    def open(self, sampler: Sampler) -> ChatModel:
        from agentic_rl.agents.remote import RemotePolicy

        return RemotePolicy(Api(api_settings(self.config, self.limits.of_this_worker()), None))


OtherModelSettings = LocalModelSettings | RemoteModelSettings


def api_settings(model: ModelConfig, api: ApiConfig) -> ApiSettings:
    if name := next(filter(_KEYS.get, model.extra_body), None):
        raise UserError(f"model.extra_body cannot set `{name}`; use {_KEYS[name]}")
    endpoint = Endpoint.find(model.base_url, model.api_key_env)
    return ApiSettings(model.path, endpoint, model.extra_body, api)


class NoSampler:
    """The `Sampler` of a `Policy` of which only the tokenizer and the template are used."""

    async def sample(self, request: SampleRequest) -> Sample:
        raise RuntimeError("this model's sampler is in another process")
