"""From a config's keys to the API that they describe."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from agentic_rl.cli.messages import warn
from agentic_rl.config.schema import ApiConfig, ModelConfig
from agentic_rl.core.errors import UserError
from agentic_rl.core.memo import Memo
from agentic_rl.services.api import Api, ApiSettings
from agentic_rl.services.pacing import Limits
from agentic_rl.services.providers import Endpoint

# Fields that would silently override a config key.
_KEYS = {
    "temperature": "rollout.temperature and rollout.eval_temperature",
    "max_tokens": "rollout.max_new_tokens",
    "max_completion_tokens": "rollout.max_new_tokens",
}


def api_settings(model: ModelConfig, api: ApiConfig) -> ApiSettings:
    if name := next(filter(_KEYS.get, model.extra_body), None):
        raise UserError(f"model.extra_body cannot set `{name}`; use {_KEYS[name]}")
    return ApiSettings(
        model.path,
        Endpoint.find(model.base_url, model.api_key_env),
        model.extra_body,
        Limits(api.max_concurrency, api.requests_per_minute, api.tokens_per_minute),
        None if api.timeout_s == "auto" else api.timeout_s,
        api.max_attempts,
    )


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
