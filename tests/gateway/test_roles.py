"""A program names a role by its key."""

import asyncio
import sys

from agentic_rl import run_command
from agentic_rl.agents.episode_roles import OtherModels
from agentic_rl.agents.function import FunctionRunner
from agentic_rl.agents.roles_config import RolesConfig
from agentic_rl.gateway.config import GatewayConfig
from agentic_rl.gateway.episodes import with_gateway
from tests.gateway.test_episodes import HI, ask
from tests.support.scripted import group_request, scripted_policy

PROGRAM = """
import json, os, sys, urllib.request
for suffix in sys.argv[1:]:
    messages = [{"role": "user", "content": "hi"}]
    body = json.dumps({"model": "m" + suffix, "messages": messages, "temperature": 0})
    url, key = os.environ["OPENAI_BASE_URL"], os.environ["OPENAI_API_KEY"] + suffix
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/chat/completions", body.encode(), headers)
    print(json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"])
"""


def played(agent, **gateway):
    config = RolesConfig(models={"judge": {"path": "m"}}, played_by={"checker": "policy"})
    others = OtherModels(config, {"judge": scripted_policy("cold")})
    served = with_gateway(agent, GatewayConfig(enabled=True, **gateway))
    runner = FunctionRunner(served, scripted_policy(), 60, 1, others=others)
    return asyncio.run(runner.episode(group_request(), 0))


def test_a_key_with_a_role_reaches_that_roles_model():
    async def agent(task, chat):
        said = await run_command(chat, [sys.executable, "-c", PROGRAM, "", ".judge"])
        said += await run_command(chat.as_role("checker"), [sys.executable, "-c", PROGRAM, ""])
        return {"policy": said.split() == ["hello", "cold", "hello"], "checker": -1}

    episode = played(agent)
    assert episode.role_rewards == {"policy": 1, "checker": -1}, episode.failure
    found = [(turn.role, turn.train, turn.settings.is_greedy) for turn in episode.turns]
    assert found == [("policy", True, False), ("judge", False, True), ("checker", True, False)]


def test_a_key_with_an_unknown_role_fails_the_episode_though_the_agent_goes_on():
    async def agent(task, chat):
        await run_command(chat, [sys.executable, "-c", PROGRAM, "", ".jugde"], check=False)
        return 1

    assert "the config has no role jugde" in played(agent).failure.detail


def test_a_full_judge_gives_no_empty_verdict():
    async def agent(task, chat):
        await chat.complete(HI)
        for messages in (HI, [{"role": "user", "content": "long " * 999}]):
            await asyncio.to_thread(ask, chat.as_role("judge"), messages)
        return 1

    assert played(agent, empty_reply_when_full=True).failed_by_overflow
