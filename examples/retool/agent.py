"""ReTool (arXiv 2504.11536): solve a maths problem, running Python along the way."""

from agentic_rl import Chat, ToolCall, use_tools
from agentic_rl.rewards import grade_math
from agentic_rl.tools import python_tool

PYTHON = python_tool()
EXAMPLE = ToolCall("example", "python", {"code": "12 + 30"})
PROMPT = [
    {"role": "system", "content": "Use Python to calculate. End by stating the answer."},
    {"role": "user", "content": "What is 12 plus 30?"},
    {"role": "assistant", "content": "", "tool_calls": [EXAMPLE.as_json()]},
    EXAMPLE.result("42"),
    {"role": "assistant", "content": "The answer is $42$."},
]


async def solve(task: dict, chat: Chat) -> float:
    """A row is DAPO-Math's, or has a question and an answer."""
    keys = ("question", "answer") if "question" in task else ("prompt", "solution")
    question, answer = (task[key] for key in keys)
    messages = [*PROMPT, {"role": "user", "content": question}]
    run = await use_tools(chat, messages, [PYTHON], max_turns=6, max_calls=4)
    return 1.0 if run.answer and await grade_math(run.answer, answer) else -1.0
