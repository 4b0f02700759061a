"""Training a program without changing it: run it, and grade what it did."""

import sys
from pathlib import Path

from agentic_rl import Chat, run_command
from agentic_rl.rewards import grade_math

HARNESS = [sys.executable, Path(__file__).with_name("ask.py")]


async def solve(task: dict, chat: Chat) -> float:
    output = await run_command(chat, HARNESS, stdin=task["question"])
    return await grade_math(output, task["answer"])
