"""`doctor --model`: whether an API answers one call, several at once, and a tool's result."""

import asyncio
import time
from pathlib import Path

from agentic_rl.agents.dialogue import ApiDownError, ContextFullError, RefusedCallError
from agentic_rl.agents.remote import RemotePolicy
from agentic_rl.app.in_process import described
from agentic_rl.chat_models import api_settings
from agentic_rl.config.profiles import load_dotenv, profile_values
from agentic_rl.core.episode import Message
from agentic_rl.core.sampling import SamplingSettings
from agentic_rl.core.tool_call import tool_schema
from agentic_rl.errors import UserError
from agentic_rl.models.config import ModelConfig
from agentic_rl.services.api import Api
from agentic_rl.services.pacing import ApiConfig

_AT_ONCE = 4
_FAILURES = (ApiDownError, ContextFullError, RefusedCallError)
_QUESTION = [{"role": "user", "content": "Reply with the word ready."}]
_TOOL_QUESTION = {
    "role": "user",
    "content": "Look up the code of door 7 with the tool, and say it.",
}
_TOOL = tool_schema(
    "door_code",
    "Gives the code of a door.",
    {"type": "object", "properties": {"door": {"type": "integer"}}, "required": ["door"]},
)
_WITH_THOUGHT = SamplingSettings(2048)


def check_api(name: str) -> None:
    load_dotenv([Path.cwd()])
    values = profile_values(name)
    model = ModelConfig(**{k[6:]: v for k, v in values.items() if k.startswith("model.")})
    settings = api_settings(model, ApiConfig(timeout_s=120, max_attempts=1))
    api, key = Api(settings, None), settings.endpoint.headers["Authorization"]
    ending = key[-4:] if len(key.removeprefix("Bearer ")) >= 20 else ""
    print(f"{model.path} at {api.url}, with the key ***{ending} from {model.api_key_env}")
    asyncio.run(_try(api))
    obstacle = asyncio.run(_try_tool(api))
    print(f"a tool call and its result: {obstacle or 'answered'}\n{described(api.usage)}")
    print(
        "The model is ready, but only for agents without tools."
        if obstacle
        else "The model is ready."
    )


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
    except _FAILURES as error:
        return str(error)
    return None


async def _try_tool(api: Api) -> str | None:
    """Why the model makes no tool call, if it does not. Failing after a call is an error."""
    dialogue = RemotePolicy(api).dialogue(0, 0)
    messages: list[Message] = [_TOOL_QUESTION]
    try:
        reply = (await dialogue.reply(messages, [_TOOL], _WITH_THOUGHT)).reply
        if not reply.tool_calls:
            return "the model called no tool"
        messages += [reply.message, *(call.result("4821") for call in reply.tool_calls)]
        await dialogue.reply(messages, [_TOOL], _WITH_THOUGHT)
    except _FAILURES as error:
        if isinstance(error, RefusedCallError) and len(messages) == 1:
            return f"the API takes no tools: {error}"
        raise UserError(f"a tool call and its result: {error}") from None
    return None
