"""An agent that may call a calculator once, and must then state the answer."""

import operator
import re

from agentic_rl import Chat

PROMPT = [
    {"role": "system", "content": "Use the calculator, then state the answer."},
    {"role": "user", "content": "What is 12 plus 30?"},
    {"role": "assistant", "content": "<calc>12+30</calc>"},
    {"role": "user", "content": "Result: 42"},
    {"role": "assistant", "content": "The answer is 42."},
]
OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


async def solve(task: dict, chat: Chat) -> float:
    messages = [*PROMPT, {"role": "user", "content": task["question"]}]
    reply = await chat.complete(messages)
    if call := re.search(r"<calc>(.*?)</calc>", reply.text):
        messages += [reply.message, {"role": "user", "content": calculate(call[1])}]
        reply = await chat.complete(messages)
    numbers = re.findall(r"-?\d+", reply.text.replace(",", ""))
    return float(reply.finish_reason == "stop" and numbers[-1:] == [task["answer"]])


def calculate(expression: str) -> str:
    match = re.fullmatch(r"\s*(\d{1,20})\s*([-+*])\s*(\d{1,20})\s*", expression)
    if not match:
        return "Error: write two numbers with +, - or * between them."
    return f"Result: {OPERATIONS[match[2]](int(match[1]), int(match[3]))}"
