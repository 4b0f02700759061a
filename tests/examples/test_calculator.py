import asyncio

import pytest

from agentic_rl.agent_runners import load_agent
from agentic_rl.agents.function import FunctionRunner
from agentic_rl.core.loop import GroupRequest
from agentic_rl.data.tasks import read_tasks
from tests.support.jobs import REPOSITORY, load_config
from tests.support.scripted import SETTINGS, scripted_policy

FOLDER = REPOSITORY / "examples/calculator"


def test_held_out_questions_are_not_trained_on():
    train, test = (read_tasks(FOLDER / name) for name in ("train.jsonl", "test.jsonl"))
    assert len({task["question"] for task in [*train, *test]}) == len(train) + len(test)


@pytest.mark.parametrize(
    ("replies", "tool_output", "reward"),
    [
        (["<calc>120*11</calc>", "It is 1,320."], "Result: 1320", 1.0),
        (["<calc>120+11</calc>", "It is 131."], "Result: 131", 0.0),
        (["<calc>9**9**9</calc>", "Sorry."], "Error: ", 0.0),
    ],
)
def test_the_quickstart_agent(replies, tool_output, reward):
    agent = load_agent(load_config(REPOSITORY / "configs/quickstart.yaml", []).agent.path)
    request = GroupRequest(0, {"question": "120 times 11?", "answer": "1320"}, 1, SETTINGS, 0)
    [group] = asyncio.run(FunctionRunner(agent, scripted_policy(*replies), 30, 1).run([request]))
    [episode] = group.episodes
    assert episode.messages[-2]["content"].startswith(tool_output)
    assert episode.reward == reward
