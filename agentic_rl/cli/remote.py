"""From a config's keys to the API that they describe."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

from agentic_rl.agents.remote.api import Api, ApiSettings
from agentic_rl.agents.remote.pacing import Limits
from agentic_rl.cli.messages import warn
from agentic_rl.config.schema import ApiConfig, ModelConfig
from agentic_rl.core.errors import UserError
from agentic_rl.core.memo import Memo


def api_settings(model: ModelConfig, api: ApiConfig) -> ApiSettings:
    key = os.environ.get(name := model.api_key_env, "").strip()
    if not key:
        raise UserError(f"the variable {name} holds no key; export it, or put it in a .env file")
    if not (key.isascii() and key.isprintable()):
        raise UserError(f"the key in {name} has a character that no key has; copy it again")
    if model.base_url and not model.base_url.startswith(("http://", "https://")):
        raise UserError(f"the URL {model.base_url} must begin with http:// or https://")
    if "@" in urlsplit(model.base_url or "").netloc:
        raise UserError("the API's URL holds a password, which would be saved with the config")
    limits = Limits(api.max_concurrency, api.requests_per_minute, api.tokens_per_minute)
    return ApiSettings(model.path, model.base_url, key, limits, api.timeout_s, api.max_attempts)


@contextmanager
def open_api(model: ModelConfig, keys: ApiConfig, memo: Memo | None) -> Iterator[Api]:
    """However the command ends, it says what it has spent."""
    api = Api(api_settings(model, keys), memo, warn)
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
