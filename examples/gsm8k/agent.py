"""Grade-school maths in one turn. A task is a GSM8K row: a question and a worked answer."""

from agentic_rl import Chat
from agentic_rl.rewards import grade_math

INSTRUCTION = "Solve the problem step by step, and put the final answer in \\boxed{}."


async def solve(task: dict, chat: Chat) -> float:
    reply = await chat.complete(
        [
            {"role": "system", "content": INSTRUCTION},
            {"role": "user", "content": task["question"]},
        ]
    )
    return await grade_math(reply.text, task["answer"])
