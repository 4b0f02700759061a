"""A text-to-SQL agent. It may try again after a query that fails or finds nothing."""

import sqlite3
from collections import Counter
from collections.abc import AsyncIterator
from contextlib import closing
from pathlib import Path

from agentic_rl import Chat

EXAMPLE = [
    {"role": "user", "content": "Which ships are from Oslo?"},
    {"role": "assistant", "content": "SELECT name FROM ships WHERE port = 'Oslo';"},
]
FUNCTIONS = {"count", "sum", "avg", "min", "max", "abs", "round", "lower", "upper", "like"}
MOST_ROWS, MOST_INSTRUCTIONS = 1000, 10**6


async def open_database(script: str) -> AsyncIterator[dict]:
    """Each rollout worker runs this once, and its episodes share the connection."""
    with closing(sqlite3.connect(":memory:")) as database:
        database.executescript((Path(__file__).parent / script).read_text())
        tables = "\n".join(sql for (sql,) in database.execute("SELECT sql FROM sqlite_master"))
        database.set_authorizer(only_reading)
        yield {"database": database, "tables": tables}


async def solve(
    task: dict, chat: Chat, database: sqlite3.Connection, tables: str, max_queries: int = 2
) -> float:
    system = {"role": "system", "content": f"Answer with one SQLite query.\n{tables}"}
    messages = [system, *EXAMPLE, {"role": "user", "content": task["question"]}]
    errors = 0
    for queries in range(1, max_queries + 1):
        reply = await chat.complete(messages, stop=";")
        try:
            rows, problem = run(database, reply.text), "The query found no rows."
        except (sqlite3.Error, sqlite3.Warning, ValueError) as error:
            rows, problem, errors = [], f"The query failed: {error}", errors + 1
        if rows or queries == max_queries:
            break
        summary = await summarise(chat, reply.text, problem)
        messages += [reply.message, {"role": "user", "content": f"{summary}\n{task['question']}"}]
    chat.log(queries=queries, sql_errors=errors)
    return float(Counter(rows) == Counter(run(database, task["sql"])))


async def summarise(chat: Chat, query: str, problem: str) -> str:
    """The reward says nothing of this reply's worth, so it is not trained."""
    asking = f"{query}\n{problem}\nSay in one sentence what went wrong."
    messages = [{"role": "user", "content": asking}]
    return (await chat.complete(messages, train=False, max_new_tokens=16, stop=".")).text


def run(database: sqlite3.Connection, query: str) -> list[tuple]:
    database.set_progress_handler(lambda: True, MOST_INSTRUCTIONS)  # which ends a longer query
    with closing(database.execute(query)) as cursor:
        return cursor.fetchmany(MOST_ROWS)


def only_reading(action: int, _: str | None, name: str | None, *__: str | None) -> int:
    is_known = action == sqlite3.SQLITE_FUNCTION and str(name).lower() in FUNCTIONS
    is_reading = action in (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ)
    return sqlite3.SQLITE_OK if is_known or is_reading else sqlite3.SQLITE_DENY
