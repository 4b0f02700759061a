"""The calculator agent as one would write it for OpenAI's API. Only its URL and key are ours."""

import json
import re

from agent import calculate
from openai import AsyncOpenAI

from agentic_rl import Chat

PARAMETERS = {"type": "object", "properties": {"expression": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "calc", "parameters": PARAMETERS}}]
EXAMPLE_CALL = {"name": "calc", "arguments": '{"expression": "12+30"}'}
PROMPT = [
    {"role": "system", "content": "Use the calculator, then state the answer."},
    {"role": "user", "content": "What is 12 plus 30?"},
    {
        "role": "assistant",
        "tool_calls": [{"id": "a", "type": "function", "function": EXAMPLE_CALL}],
    },
    {"role": "tool", "tool_call_id": "a", "content": "42"},
    {"role": "assistant", "content": "The answer is 42."},
]


async def answer(client: AsyncOpenAI, question: str) -> str:
    messages = [*PROMPT, {"role": "user", "content": question}]
    for _ in range(2):
        response = await client.chat.completions.create(model="any", messages=messages, tools=TOOLS)
        [choice] = response.choices
        if not choice.message.tool_calls:
            break
        messages.append(choice.message)
        for call in choice.message.tool_calls:
            expression = str(json.loads(call.function.arguments).get("expression"))
            result = calculate(expression).removeprefix("Result: ")
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return choice.message.content if choice.finish_reason == "stop" else ""


async def solve(task: dict, chat: Chat) -> float:
    async with AsyncOpenAI(base_url=chat.base_url, api_key=chat.api_key) as client:
        text = await answer(client, task["question"])
    return float(re.findall(r"-?\d+", text.replace(",", ""))[-1:] == [task["answer"]])
