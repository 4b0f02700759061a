"""Search-R1 (arXiv 2503.09516): search as often as needed, then give a short answer."""

import functools
import os
import re
from pathlib import Path

from agentic_rl import Chat, ToolCall, use_tools
from agentic_rl.rewards import grade_exact
from agentic_rl.tools import Tool, bm25_search, http_search


def worked_example(question: str, query: str, found: str, answer: str) -> list[dict]:
    call = ToolCall(f"example_{answer}", "search", {"query": query})
    return [
        {"role": "user", "content": question},
        {"role": "assistant", "content": "", "tool_calls": [call.as_json()]},
        call.result(f"[1] {found}"),
        {"role": "assistant", "content": f"Answer: {answer}"},
    ]


# After one example, a small model gives that example's kind of answer whatever is asked.
PROMPT = [
    {"role": "system", "content": "Search for the facts. End with one line: Answer: a few words"},
    *worked_example(
        "Where does the ship Tern go?", "ship Tern", "The ship Tern carries flax to Riga.", "Riga"
    ),
    *worked_example(
        "What does the ship Petrel carry?",
        "ship Petrel",
        "The ship Petrel carries slate to Cork.",
        "slate",
    ),
]


async def solve(task: dict, chat: Chat) -> dict[str, float]:
    url = os.environ.get("RETRIEVER_URL", "http://127.0.0.1:8000/retrieve")
    return await research(task, chat, http_search(url))


async def solve_offline(task: dict, chat: Chat) -> dict[str, float]:
    return await research(task, chat, small_index())


async def research(task: dict, chat: Chat, search: Tool) -> dict[str, float]:
    messages = [*PROMPT, {"role": "user", "content": task["question"]}]
    run = await use_tools(chat, messages, [search], max_turns=6, max_calls=4)
    answers = re.findall(r"^Answer:(.*)$", run.answer or "", re.MULTILINE)
    if len(answers) != 1:
        return {"format": -0.1}
    return {"correct": grade_exact(answers[0], task["golden_answers"])}


@functools.cache
def small_index() -> Tool:
    return bm25_search(Path(__file__).with_name("corpus.jsonl"), results=1)
