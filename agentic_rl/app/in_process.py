"""Running the agent in this process, on a local or remote model, with no Ray and no trainer."""

import os
import tempfile
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from agentic_rl.agent_runners import Runner, UserAgent
from agentic_rl.agents.dialogue import ChatModel
from agentic_rl.agents.group_reward import GroupGrader
from agentic_rl.agents.library import Lessons, Taught
from agentic_rl.agents.policy import Policy
from agentic_rl.app.convert import as_hf_folder
from agentic_rl.app.inputs import open_agent
from agentic_rl.app.model_inputs import AUTO_CONTEXT_TOKENS, open_model
from agentic_rl.app.reward_model import reward_model_settings
from agentic_rl.app.role_models import about
from agentic_rl.app.setup import sampler_settings, with_sampler_chosen
from agentic_rl.chat_models import api_settings
from agentic_rl.cluster.variables import INTERFACE_VARIABLES, with_variables
from agentic_rl.config.schema import Config
from agentic_rl.core.episode import Group
from agentic_rl.core.sampling import Sample, Sampler, SampleRequest
from agentic_rl.devices.device import Device
from agentic_rl.devices.selection import local_device
from agentic_rl.errors import UserError
from agentic_rl.models.config import ModelConfig
from agentic_rl.reward_model.loading import open_reward_model
from agentic_rl.reward_model.model import cases_of, with_scores
from agentic_rl.runtime.response_cache import ResponseCache
from agentic_rl.runtime.side_loop import SideLoop
from agentic_rl.samplers.backend import open_sampler
from agentic_rl.services.api import Api
from agentic_rl.services.pacing import ApiConfig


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
    agent: UserAgent
    chat_model: ChatModel
    untaught: ChatModel  # the model without any library
    config: Config  # with the reply limit that suits the model
    reward_model: list[GroupGrader]
    others: dict[str, ChatModel]  # `roles.models`

    @asynccontextmanager
    async def running(self) -> AsyncIterator[Runner]:
        running = self.agent.running(self.chat_model, self.config.rollout, others=self.others)
        async with running as runner:
            yield replace(runner, graders=[*runner.graders, *self.reward_model])


@contextmanager
def in_process(
    config: Config,
    *,
    lessons: Callable[[], Lessons] | None = None,
    cache: ResponseCache | None = None,
) -> Iterator[Local]:
    agent, is_remote = open_agent(config), config.rollout.is_remote
    if agent.is_plugin and (is_remote or lessons):
        raise UserError("a plugin works in tokens, so it can use no remote model and no library")
    # All the local models stay on the device.
    if (count := bool(config.reward_model.path) + (not is_remote) + len(config.roles.local)) > 1:
        share = config.rollout.memory_fraction / count
        config = config.with_values({"rollout.memory_fraction": share})
    own = _own_policy(config, is_plugin=agent.is_plugin)
    with _remote_policy(config, cache) if is_remote else own as model:
        tokens = model.context_tokens if isinstance(model, Policy) else AUTO_CONTEXT_TOKENS
        if isinstance(model, Policy):
            config = config.with_reply_limit(tokens)
        with _reward_model(config, tokens) as graders, _role_models(config, cache) as others:
            taught = Taught(model, lessons) if lessons else model
            yield Local(agent, taught, model, config, graders, others)


@contextmanager
def _role_models(config: Config, cache: ResponseCache | None) -> Iterator[dict[str, ChatModel]]:
    with ExitStack() as stack:
        models = {}
        for name in config.roles.models:
            own = config.of_model(name)
            with about(name):
                if own.rollout.is_remote:
                    models[name] = stack.enter_context(_remote_policy(own, cache))
                else:
                    models[name] = stack.enter_context(_own_policy(own, is_plugin=False))
        yield models


@contextmanager
def _reward_model(config: Config, episode_tokens: int) -> Iterator[list[GroupGrader]]:
    if not (keys := config.reward_model).path:
        yield []
        return
    device = local_device(config.cluster.device)
    local = config.with_values({"rollout.backend": "auto"}) if config.rollout.is_remote else config
    settings = reward_model_settings(
        with_sampler_chosen(local, device), device, episode_tokens, sleeps=False
    )
    assert settings
    with _engine_variables(device):
        model = (loop := SideLoop("reward model")).submit(open_reward_model(settings)).result()

        async def grade(group: Group) -> Group:
            return with_scores(
                group, await loop.run(model.score(cases_of(group, keys))), keys.weight
            )

        try:
            yield [grade]
        finally:
            loop.submit(model.close()).result()


def _engine_variables(device: Device) -> AbstractContextManager[None]:
    environment = device.environment([], trains=False)
    variables = {k: os.environ.get(k, v) for k, v in environment.defaults.items()}
    return with_variables(
        variables | environment.required | dict.fromkeys(INTERFACE_VARIABLES, "lo")
    )


@contextmanager
def _remote_policy(config: Config, cache: ResponseCache | None) -> Iterator[ChatModel]:
    from agentic_rl.agents.remote import RemotePolicy

    with open_api(config.model, config.api, cache) as api:
        yield RemotePolicy(api)


@contextmanager
def _own_policy(config: Config, *, is_plugin: bool) -> Iterator[ChatModel]:
    device = local_device(config.cluster.device)
    config = with_sampler_chosen(config, device)
    model = open_model(config, is_plugin=is_plugin, downloads_weights=True)
    settings = sampler_settings(config, model, device, sleeps=False)
    with tempfile.TemporaryDirectory() as scratch, _engine_variables(device):
        if model.mcore_weights:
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


@dataclass(frozen=True)
class _FromAnyLoop:
    sampler: Sampler
    loop: SideLoop

    async def sample(self, request: SampleRequest) -> Sample:
        return await self.loop.run(self.sampler.sample(request))
