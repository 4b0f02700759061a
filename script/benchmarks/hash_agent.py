"""The benchmark's agent: one reply, with a reward that leaves no group without signal."""

import zlib
from typing import Any


def hash_reward(text: str) -> float:
    return zlib.crc32(text.encode()) / 2**32


async def solve(task: dict[str, Any], chat: Any) -> float:
    reply = await chat.complete(task["prompt"])
    return hash_reward(reply.text)
