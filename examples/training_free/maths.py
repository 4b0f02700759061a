"""Maths problems, by reasoning alone or with Python. A row has a problem and its answer."""

import functools

from agentic_rl import Chat, use_tools
from agentic_rl.rewards import grade_math
from agentic_rl.tools import python_tool

ASK = "Solve the problem. Put the final answer in \\boxed{}."
PROBLEM_KEYS = ("problem", "question", "prompt")
ANSWER_KEYS = ("groundtruth", "answer", "solution")
python = functools.cache(python_tool)


async def by_prompt(task: dict, chat: Chat) -> float:
    reply = await chat.complete(opening(task, ASK))
    return await grade_math(reply.text, column(task, ANSWER_KEYS))


async def by_agent(task: dict, chat: Chat) -> float:
    run = await use_tools(chat, opening(task, f"{ASK} You can run Python."), [python()])
    return await grade_math(run.answer or "", column(task, ANSWER_KEYS))


def opening(task: dict, ask: str) -> list[dict]:
    problem = column(task, PROBLEM_KEYS)
    return [{"role": "system", "content": ask}, {"role": "user", "content": problem}]


def column(task: dict, names: tuple[str, ...]) -> str:
    if not (present := [name for name in names if name in task]):
        raise KeyError(f"the row has none of {', '.join(names)}")
    return str(task[present[0]])
