import asyncio

import openai
import pytest

from agentic_rl.core.sampling import SamplingSettings
from agentic_rl.gateway.config import GatewayConfig
from agentic_rl.gateway.online import OnlineService
from agentic_rl.loop.checkpoints import Checkpoints
from agentic_rl.loop.feedback import FeedbackFeed
from tests.support.scripted import scripted_policy
from tests.support.sdk_agents import PARAMETERS
from tests.support.tiny import PLAIN

SHOUT = [{"type": "function", "function": {"name": "shout", "parameters": PARAMETERS}}]


def served(policy, folder, work):
    async def run():
        feed = FeedbackFeed(folder / "feedback.db", 1, 9, Checkpoints(folder, 1))
        service = OnlineService(policy, SamplingSettings(64), GatewayConfig(), feed, "key")
        async with (
            service.listening("127.0.0.1", 0) as port,
            openai.AsyncOpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="key") as client,
        ):
            return await work(client, feed)

    return asyncio.run(run())


def ask(client, **options):
    messages = [{"role": "user", "content": "hi"}]
    return client.chat.completions.create(model="m", messages=messages, tools=SHOUT, **options)


def test_only_the_reply_that_was_rated_is_trained(tmp_path):
    async def work(client, feed):
        feed.admit([1])
        answers = [await ask(client), await ask(client)]
        await feed.rate(answers[0].id, 1.0)
        return {a.choices[0].message.tool_calls[0].id for a in answers}, await feed.take()

    good = "<shout>a</shout>"
    policy = scripted_policy("<shout>oops", good, good, template=PLAIN, context_tokens=2048)
    ids, [group] = served(policy, tmp_path, work)
    [turn] = group.episodes[0].turns
    assert (len(ids), policy.codec.decode(turn.sampled_ids).startswith(good)) == (2, True)
    assert turn.context_ids == policy.sampler.requests[1].prompt_ids


def test_requests_wait_until_the_run_has_resumed(tmp_path):
    async def work(client, feed):
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(ask(client), 0.5)

    served(policy := scripted_policy("a", template=PLAIN), tmp_path, work)
    assert not policy.sampler.requests


@pytest.mark.parametrize("greedy", [{"temperature": 0}, {"top_p": 0}, {"extra_body": {"top_k": 1}}])
def test_a_greedy_request_is_sampled_so_that_its_feedback_is_trained(tmp_path, greedy):
    async def work(client, feed):
        feed.admit([1])
        await feed.rate((await ask(client, **greedy)).id, 1.0)
        return await feed.take()

    [group] = served(scripted_policy("a", template=PLAIN, context_tokens=2048), tmp_path, work)
    assert group.episodes[0].turns[0].is_trainable
