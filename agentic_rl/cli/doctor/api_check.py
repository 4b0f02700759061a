"""`doctor --model`: whether an API answers one call, and several at once."""

import asyncio
import time
from pathlib import Path

from agentic_rl.agents.dialogue import ApiDownError, ContextFullError, RefusedCallError
from agentic_rl.agents.remote.api import Api
from agentic_rl.agents.remote.dialogue import RemotePolicy
from agentic_rl.cli.messages import warn
from agentic_rl.cli.remote import api_settings, described
from agentic_rl.config.profiles import load_dotenv, profile_values
from agentic_rl.config.schema import ApiConfig, ModelConfig
from agentic_rl.core.errors import UserError
from agentic_rl.core.sampling import SamplingSettings

_AT_ONCE = 4
_QUESTION = [{"role": "user", "content": "Reply with the word ready."}]


def check_api(name: str) -> None:
    load_dotenv([Path.cwd()], warn)
    values = profile_values(name)
    model = ModelConfig(**{k[6:]: v for k, v in values.items() if k.startswith("model.")})
    settings = api_settings(model, ApiConfig(timeout_s=60, max_attempts=1))
    api, key = Api(settings, None, warn), settings.key
    ending = key[-4:] if len(key) >= 20 else ""
    print(f"{model.path} at {api.url}, with the key ***{ending} from {model.api_key_env}")
    asyncio.run(_try(api))
    print(f"{described(api.usage)}\nThe model is ready.")


async def _try(api: Api) -> None:
    for count, label in ((1, "one call"), (_AT_ONCE, f"{_AT_ONCE} calls at once")):
        started = time.monotonic()
        problems = list(filter(None, await asyncio.gather(*(_call(api) for _ in range(count)))))
        if problems:
            limit = "it is rate-limited; see api.max_concurrency. " * bool(api.usage["throttled"])
            raise UserError(f"{label}: {len(problems)} failed: {limit}{problems[0]}")
        print(f"{label}: answered in {time.monotonic() - started:.1f} s", flush=True)


async def _call(api: Api) -> str | None:
    """What went wrong, if anything did."""
    try:
        await RemotePolicy(api).dialogue(0, 0).reply(_QUESTION, [], SamplingSettings(16))
    except (ApiDownError, ContextFullError, RefusedCallError) as error:
        return str(error)
    return None
