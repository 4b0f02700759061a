"""A sampler that says what a test tells it to, and remembers what it was asked."""

import asyncio
import itertools

from agentic_rl.agents.policy import Policy
from agentic_rl.agents.text import TextCodec
from agentic_rl.core.loop import GroupRequest
from agentic_rl.core.sampling import Sample, SamplingSettings
from agentic_rl.samplers.config import RolloutConfig
from tests.support.tiny import CHATML, VOCABULARY, make_tokenizer

END = 2
SETTINGS = SamplingSettings(max_new_tokens=8, temperature=0.7)


class ScriptedSampler:
    def __init__(self, replies):
        self.requests = []
        self.most_at_once = self._at_once = 0
        self._replies = itertools.cycle(replies)

    async def sample(self, request):
        self.requests.append(request)
        reply = next(self._replies)
        self._at_once += 1
        self.most_at_once = max(self.most_at_once, self._at_once)
        await asyncio.sleep(0.01)
        self._at_once -= 1
        if isinstance(reply, Exception):
            raise reply
        reason = "stop" if reply[-1] == END else "length"
        return Sample(reply, [-0.1 * (i + 1) for i in range(len(reply))], reason, version=3)


def scripted_policy(*replies, template=CHATML, context_tokens=512, template_kwargs=None):
    """A string is spelled one character to a token, which is not how it would be encoded."""
    tokenizer = make_tokenizer(template)
    scripts = [
        [*(i for char in reply for i in tokenizer.encode(char)), END]
        if isinstance(reply, str)
        else reply
        for reply in replies or ["hello"]
    ]
    codec = TextCodec(tokenizer, frozenset({END}), template_kwargs)
    return Policy(ScriptedSampler(scripts), codec, context_tokens, VOCABULARY)


def group_request(id=0, size=2, **fields):
    return GroupRequest(id, {"question": f"question {id}"}, size, SETTINGS, seed=id, **fields)


def rollout_config(**keys):
    """The section whose sampling is `SETTINGS`."""
    return RolloutConfig(
        max_new_tokens=SETTINGS.max_new_tokens, temperature=SETTINGS.temperature, **keys
    )
