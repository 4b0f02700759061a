"""Opening the models of `roles.models`, each as a run opens its policy."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from agentic_rl.agents.roles_config import key_of
from agentic_rl.app.model_inputs import ModelInputs, open_model
from agentic_rl.chat_models import api_settings
from agentic_rl.config.schema import Config
from agentic_rl.core.model import role_of
from agentic_rl.errors import UserError
from agentic_rl.models.config import ModelSpec


@contextmanager
def about(name: str) -> Iterator[None]:
    """Says which model an error is about, as its text names only `model` or `rollout` keys."""
    try:
        yield
    except UserError as error:
        raise UserError(f"{key_of(name)}: {error}") from error


def open_role_models(config: Config, *, downloads_weights: bool) -> dict[str, ModelInputs]:
    """Returns the local ones. Of an API, only the URL and the key are checked."""
    opened = {}
    for name in config.roles.models:
        own = config.of_model(name)
        with about(name):
            if own.rollout.is_remote:
                api_settings(own.model, own.api)
            else:
                opened[name] = open_model(own, is_plugin=False, downloads_weights=downloads_weights)
    return opened


def trainer_roles(config: Config, opened: dict[str, ModelInputs]) -> dict[str, ModelSpec]:
    """What the trainer holds for the trained ones: each with its own reference or critic."""
    if config.roles.trained and config.has_teacher:
        raise UserError(
            f"{key_of(config.roles.trained[0])}.train: {config.algorithm.name} has a teacher, "
            "which scores only the policy's ids"
        )
    return {
        role_of(name, role): replace(spec, path=str(opened[name].folder), owner=name)
        for name in config.roles.trained
        for role, spec in config.models.items()
    }
