import asyncio
import runpy
from dataclasses import replace

import pytest

from agentic_rl.app.inputs import open_agent
from tests.support.jobs import REPOSITORY, load_config, read_lines
from tests.support.scripted import group_request, scripted_policy

FOLDER = REPOSITORY / "examples/sql"
TASK = {"question": "How many?", "sql": "SELECT COUNT(*) FROM ships;"}


def play(*replies):
    config = load_config(FOLDER / "cpu.yaml", [])

    async def run():
        async with open_agent(config).running(scripted_policy(*replies), config.rollout) as runner:
            return await runner.run([replace(group_request(size=1), task=TASK)])

    return asyncio.run(run())[0].episodes[0]


@pytest.mark.parametrize(
    "first",
    [
        "DROP TABLE ships;",
        "ATTACH 'made.db' AS other;",
        "SELECT zeroblob(1000000000);",
        "SELECT COUNT(*) FROM ships a, ships b, ships c, ships d, ships e, ships f;",
        "SELECT\0;",
    ],
)
def test_a_bad_query_does_no_harm_and_is_summarised_untrained(first):
    episode = play(first, "It failed.", "SELECT COUNT(name) FROM ships;")
    assert (episode.reward, episode.status) == (1, "ok")
    assert episode.metrics == {"queries": 2, "sql_errors": 1}
    assert [turn.train for turn in episode.turns] == [True, False, True]
    assert episode.messages[-2]["content"] == "It failed.\nHow many?"


def test_every_task_has_rows_as_its_answer():
    agent = runpy.run_path(str(FOLDER / "agent.py"))

    async def answers():
        async for given in agent["open_database"]("ships.sql"):
            tasks = (task for file in FOLDER.glob("*/*.jsonl") for task in read_lines(file))
            found = [agent["run"](given["database"], task["sql"]) for task in tasks]
        return found

    assert len(found := asyncio.run(answers())) == 192
    assert all(rows and rows != [(None,)] for rows in found)
