"""A command-line assistant with a calculator. It reads a question, and prints the answer.

It stands for any program that you already have: it knows only OPENAI_BASE_URL and OPENAI_API_KEY.
"""

import json
import operator
import os
import re
import sys
from urllib.request import Request, urlopen

MAX_TURNS = 8
OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
NUMBER = r"\s*(-?\d{1,15}(?:\.\d+)?)\s*"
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


def complete(messages: list[dict]) -> dict:
    request = Request(
        f"{os.environ['OPENAI_BASE_URL']}/chat/completions",
        json.dumps({"model": "any", "messages": messages, "tools": TOOLS}).encode(),
        {
            "Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}",
            "Content-Type": "application/json",
        },
    )
    with urlopen(request) as response:
        return json.load(response)["choices"][0]


def calculate(expression: object) -> str:
    match = re.fullmatch(f"{NUMBER}([-+*/]){NUMBER}", str(expression))
    if not match or (match[2] == "/" and not float(match[3])):
        return "Error: write two numbers with +, -, * or / between them."
    return f"{OPERATIONS[match[2]](float(match[1]), float(match[3])):.15g}"


def main() -> None:
    messages = [*PROMPT, {"role": "user", "content": sys.stdin.read()}]
    for _ in range(MAX_TURNS):
        choice = complete(messages)
        if choice["finish_reason"] != "tool_calls":
            print(choice["message"]["content"] if choice["finish_reason"] == "stop" else "")
            return
        messages.append(choice["message"])
        for call in choice["message"]["tool_calls"]:
            result = calculate(json.loads(call["function"]["arguments"]).get("expression"))
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})


if __name__ == "__main__":
    main()
