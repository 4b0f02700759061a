"""A remote model at a stand-in's URL, and providers that keep state on their messages."""

import asyncio

from agentic_rl.agents.remote import RemotePolicy
from agentic_rl.core.sampling import SamplingSettings
from agentic_rl.services.api import Api, ApiSettings
from agentic_rl.services.pacing import ApiConfig
from agentic_rl.services.providers import Endpoint
from tests.support.services import completion, refusal

HI = [{"role": "user", "content": "hi"}]
# What each puts on a message, and on its first tool call.
THINKERS = {
    "deepseek": ({"reasoning_content": "Hm."}, {}),
    "deepseek with no thought": ({"reasoning_content": ""}, {}),
    "gemini": ({}, {"extra_content": {"google": {"thought_signature": "c2ln"}}}),
    "openrouter": ({"reasoning": "Hm.", "reasoning_details": [{"data": "c2ln", "index": 0}]}, {}),
}


def policy(url, model="m", cache=None, extra_body=None, attempts_to_connect=3, **keys):
    endpoint = Endpoint(url, {"Authorization": "Bearer sk-secret"}, "KEY")
    settings = ApiSettings(
        model, endpoint, extra_body or {}, ApiConfig(**keys), attempts_to_connect
    )
    return RemotePolicy(Api(settings, cache))


def ask(model, seed=0, limit=9, **sampling):
    return asyncio.run(model.dialogue(seed, 0).reply(HI, [], SamplingSettings(limit, **sampling)))


def tool_call(id="a", name="echo", arguments='{"text":"7"}', **state):
    function = {"name": name, "arguments": arguments}
    return {"id": id, "type": "function", "function": function, **state}


def thinker(name):
    """It calls the first tool, and refuses the result unless its state comes back."""
    on_message, on_call = THINKERS[name]

    def answer(body):
        if not body.get("tools"):
            return completion("ready")
        if not (own := [m for m in body["messages"] if m["role"] == "assistant"]):
            call = tool_call(name=body["tools"][0]["function"]["name"], index=0, **on_call)
            return completion(None, tool_calls=[call], refusal=None, annotations=[], **on_message)
        [call] = own[0]["tool_calls"]
        state = (
            {k: v for k, v in own[0].items() if k not in ("role", "content", "tool_calls")},
            {k: v for k, v in call.items() if k not in ("id", "type", "function")},
        )
        return completion("7") if state == THINKERS[name] else refusal(400, f"wrong: {state}")

    return answer
