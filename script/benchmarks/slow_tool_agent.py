"""An agent whose tool takes seconds, and now and then much longer."""

import asyncio
import random
from typing import Any

from hash_agent import hash_reward

LEAST_S, MOST_S = 2.0, 30.0


async def solve(task: dict[str, Any], chat: Any) -> float:
    messages = [{"role": "user", "content": task["question"]}]
    reply = await chat.complete(messages)
    # Seeded by the task, so that both placements wait equally long.
    delay = LEAST_S * random.Random(task["question"]).paretovariate(0.8)
    await asyncio.sleep(min(delay, MOST_S))
    messages += [reply.message, {"role": "user", "content": "The tool is done. Go on."}]
    return hash_reward((await chat.complete(messages)).text)
