"""Questions about the web, from memory or with Serper and Jina. A row has a question and answer."""

from agentic_rl import Chat, use_tools
from agentic_rl.rewards import grade_exact
from agentic_rl.tools import jina_reader, serper_search

ASK = "End with one line: Answer: a few words"


async def by_prompt(task: dict, chat: Chat) -> float:
    return grade((await chat.complete(opening(task, ASK))).text, task)


async def by_agent(task: dict, chat: Chat) -> float:
    messages = opening(task, f"Search the web, and read the pages that you rely on. {ASK}")
    run = await use_tools(chat, messages, [serper_search(), jina_reader()], max_turns=20)
    return grade(run.answer or "", task)


def opening(task: dict, ask: str) -> list[dict]:
    return [{"role": "system", "content": ask}, {"role": "user", "content": task["question"]}]


def grade(text: str, task: dict) -> float:
    """Where answers are sentences, use `agentic_rl.rewards.Judge`."""
    _, mark, answer = text.rpartition("Answer:")
    return grade_exact(answer, task["answer"]) if mark else 0.0
