"""Running the agent in this process, on a local or remote model, with no Ray and no trainer."""

import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from agentic_rl.agent_runners import make_runner
from agentic_rl.agents.dialogue import ChatModel
from agentic_rl.agents.function import FunctionRunner
from agentic_rl.agents.library import Lessons, Taught
from agentic_rl.agents.policy import Policy
from agentic_rl.app.convert import as_hf_folder
from agentic_rl.app.inputs import open_agent, open_model
from agentic_rl.app.setup import sampler_settings, with_sampler_chosen
from agentic_rl.cluster.variables import INTERFACE_VARIABLES, with_variables
from agentic_rl.compat.agentsdk.runner import PluginRunner
from agentic_rl.config.schema import Config
from agentic_rl.core.sampling import Sample, Sampler, SampleRequest
from agentic_rl.devices.selection import local_device
from agentic_rl.errors import UserError
from agentic_rl.gateway.episodes import with_gateway
from agentic_rl.loop.checkpoints import policy_weights
from agentic_rl.models.config import ModelConfig
from agentic_rl.runtime.response_cache import ResponseCache
from agentic_rl.runtime.side_loop import SideLoop
from agentic_rl.samplers.backend import open_sampler
from agentic_rl.services.api import Api, ApiSettings
from agentic_rl.services.pacing import ApiConfig
from agentic_rl.services.providers import Endpoint
from agentic_rl.weights.hf_folder import model_files

# Fields that would silently override a config key.
_KEYS = {
    "temperature": "rollout.temperature and rollout.eval_temperature",
    "max_tokens": "rollout.max_new_tokens",
    "max_completion_tokens": "rollout.max_new_tokens",
}


def api_settings(model: ModelConfig, api: ApiConfig) -> ApiSettings:
    if name := next(filter(_KEYS.get, model.extra_body), None):
        raise UserError(f"model.extra_body cannot set `{name}`; use {_KEYS[name]}")
    endpoint = Endpoint.find(model.base_url, model.api_key_env)
    return ApiSettings(model.path, endpoint, model.extra_body, api)


@contextmanager
def open_api(model: ModelConfig, keys: ApiConfig, cache: ResponseCache | None) -> Iterator[Api]:
    """However the command ends, it says what it has spent."""
    api = Api(api_settings(model, keys), cache)
    try:
        yield api
    finally:
        if api.usage:
            print(described(api.usage))


def described(usage: Counter[str]) -> str:
    line = (
        f"API use: {usage['calls']:,} calls, {usage['prompt_tokens']:,} prompt and "
        f"{usage['completion_tokens']:,} completion tokens, {usage['retries']:,} retries"
    )
    reused = f"; {usage['reused']:,} saved replies were reused"
    return line + (reused if usage["reused"] else "")


@dataclass(frozen=True)
class Local:
    runner: FunctionRunner | PluginRunner
    untaught: ChatModel  # the model without any library
    config: Config  # with the reply limit that suits the model


@contextmanager
def in_process(
    config: Config,
    checkpoint: Path | None = None,
    *,
    lessons: Callable[[], Lessons] | None = None,
    cache: ResponseCache | None = None,
) -> Iterator[Local]:
    agent = with_gateway(open_agent(config), config.gateway)
    is_plugin, is_remote = isinstance(agent, type), config.rollout.is_remote
    if is_plugin and (is_remote or lessons):
        raise UserError("a plugin works in tokens, so it can use no remote model and no library")
    if is_remote and checkpoint:
        raise UserError("with rollout.backend: remote, there can be no --checkpoint")
    own = _own_policy(config, checkpoint, is_plugin=is_plugin)
    with _remote_policy(config, cache) if is_remote else own as model:
        if isinstance(model, Policy):
            config = config.with_reply_limit(model.context_tokens)
        chat_model = Taught(model, lessons) if lessons else model
        yield Local(make_runner(agent, chat_model, config.agent, config.rollout), model, config)


@contextmanager
def _remote_policy(config: Config, cache: ResponseCache | None) -> Iterator[ChatModel]:
    from agentic_rl.agents.remote import RemotePolicy

    with open_api(config.model, config.api, cache) as api:
        yield RemotePolicy(api)


@contextmanager
def _own_policy(config: Config, checkpoint: Path | None, *, is_plugin: bool) -> Iterator[ChatModel]:
    device = local_device(config.cluster.device)
    config = with_sampler_chosen(config, device)
    weights = policy_weights(checkpoint) if checkpoint else None
    model = open_model(config, is_plugin=is_plugin, downloads_weights=not weights)
    settings = sampler_settings(config, model, device, sleeps=False)
    environment = device.environment([], trains=False)
    variables = {k: os.environ.get(k, v) for k, v in environment.defaults.items()}
    variables |= environment.required | dict.fromkeys(INTERFACE_VARIABLES, "lo")
    with tempfile.TemporaryDirectory() as scratch, with_variables(variables):
        if weights:
            model = replace(model, folder=_joined(model.folder, weights, Path(scratch)))
        elif model.mcore_weights:
            folder = as_hf_folder(
                model.mcore_weights, model.folder, Path(scratch), is_resuming=False
            )
            model = replace(model, folder=folder)
        loop = SideLoop("sampler")
        sampler = loop.submit(open_sampler(model.folder, settings)).result()
        try:
            yield model.policy(_FromAnyLoop(sampler, loop))
        finally:
            loop.submit(sampler.close()).result()


def _joined(model_folder: Path, weights: Path, into: Path) -> Path:
    """A checkpoint has no config and no tokenizer of its own."""
    described = {name.parts[0]: model_folder / name.parts[0] for name in model_files(model_folder)}
    for name, file in (described | {file.name: file for file in weights.iterdir()}).items():
        (into / name).symlink_to(file.resolve())
    return into


@dataclass(frozen=True)
class _FromAnyLoop:
    sampler: Sampler
    loop: SideLoop

    async def sample(self, request: SampleRequest) -> Sample:
        return await self.loop.run(self.sampler.sample(request))
