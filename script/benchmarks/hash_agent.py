"""The benchmarks' agents, whose rewards leave no group without signal."""

import random
import time
import zlib
from typing import Any

SHORTEST, LONGEST = 4, 20  # a turn's reply in tokens, and its tool's output in words
TOOL_TOKENS = 150
WORDS = ("file", "line", "test", "error", "value", "result", "table", "name")  # a token each


def hash_reward(text: str) -> float:
    return zlib.crc32(text.encode()) / 2**32


async def solve(task: dict[str, Any], chat: Any) -> float:
    reply = await chat.complete(task["prompt"])
    return hash_reward(reply.text)


async def converse(task: dict[str, Any], chat: Any) -> float:
    """The lengths, and which of the question's words the tool returns, follow from the replies."""
    messages, words = list(task["prompt"]), task["prompt"][-1]["content"].split()
    for _ in range(task["turns"]):
        length = random.Random(str(messages)).randint(SHORTEST, LONGEST)
        messages.append((await chat.complete(messages, max_new_tokens=length)).message)
        rng = random.Random(str(messages))
        output = rng.choices(words, k=rng.randint(SHORTEST, LONGEST))
        messages.append({"role": "user", "content": " ".join(output)})
    return hash_reward(str(messages))


async def think(task: dict[str, Any], chat: Any) -> float:
    """Keeps only the end of each reply, as a thinking model's template drops earlier thoughts."""
    messages = list(task["prompt"])
    for _ in range(task["turns"]):
        reply = await chat.complete(messages)
        messages.append({"role": "assistant", "content": reply.text[-len(reply.text) // 4 :]})
        output = random.Random(str(messages)).choices(WORDS, k=TOOL_TOKENS)
        messages.append({"role": "user", "content": " ".join(output)})
    return hash_reward(str(messages))


async def tell_the_time(task: dict[str, Any], chat: Any) -> float:
    await chat.complete(task["prompt"], max_new_tokens=1)
    return time.time()
