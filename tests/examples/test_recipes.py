import asyncio
import subprocess
import sys

import pytest

from agentic_rl.agent_runners import load_agent
from agentic_rl.cli.main import main
from agentic_rl.testing import ScriptedModel
from tests.support.jobs import REPOSITORY, load_config, read_lines, run
from tests.support.services import service
from tests.support.without_ray import run_without_ray

EXAMPLES = REPOSITORY / "examples"
RECIPES = ["search_r1", "retool", "alfworld", "harness", "swe"]
SUM = {"question": "What is 6 times 7?", "answer": "42"}


@pytest.fixture(scope="session")
def games(tmp_path_factory):
    pytest.importorskip("textworld")
    folder, maker = tmp_path_factory.mktemp("games"), EXAMPLES / "alfworld/make_tasks.py"
    subprocess.run([sys.executable, maker, "textworld", "--games=3", f"--out={folder}"], check=True)
    return folder


def play(agent, task, *replies):
    model = ScriptedModel(replies)
    episode = asyncio.run(model.run(load_agent(f"{EXAMPLES}/{agent}"), task))
    assert not episode.failure, episode.failure.detail
    return episode, model.prompts[-1]


def test_search_r1(monkeypatch):
    task = read_lines(EXAMPLES / "search_r1/train.jsonl")[0]
    replies = (f"<search>{task['question']}</search>", f"Answer: {task['golden_answers'][0]}.")
    episode, prompt = play("search_r1/agent.py:solve_offline", task, *replies)
    assert (episode.reward, f"carries {task['golden_answers'][0]}" in prompt) == (1, True)
    with service(lambda _: (200, {"result": [[]]})) as (url, heard):
        monkeypatch.setenv("RETRIEVER_URL", url)
        episode, _ = play("search_r1/agent.py:solve", task, replies[0], "Answer: a\nAnswer: b")
    assert (episode.reward, len(heard)) == (-0.1, 1)


def test_retool(needs_bubblewrap):
    episode, prompt = play("retool/agent.py:solve", SUM, "<python>6 * 7</python>", "It is $42$.")
    assert (episode.reward, prompt.count("Result: 42")) == (1, 2)
    assert play("retool/agent.py:solve", {"prompt": "?", "solution": "1"}, "2")[0].reward == -1


@pytest.mark.parametrize("agent", ["harness/agent.py:solve", "calculator/openai_agent.py:solve"])
def test_through_the_gateway(agent, monkeypatch):
    monkeypatch.delitem(sys.modules, "agent", raising=False)
    monkeypatch.syspath_prepend(EXAMPLES / "calculator")
    episode, prompt = play(agent, SUM, "<calc>6*7</calc>", "The answer is 42.")
    assert (episode.reward, prompt.count("Result: 42")) == (1, 2)


@pytest.mark.slow
def test_textworld(games):
    import textworld

    task = read_lines(games / "train.jsonl")[0]
    walkthrough = textworld.Game.load(task["game"].replace(".z8", ".json")).metadata["walkthrough"]
    episode, _ = play("alfworld/agent.py:solve", task, "dance", *walkthrough)
    assert episode.reward_parts == pytest.approx({"won": 1, "penalty": -0.1})
    assert [turn.reward for turn in episode.turns] == [-0.1, 1]


@pytest.mark.parametrize("recipe", RECIPES)
def test_the_real_models_config_is_valid(recipe):
    rows = EXAMPLES / "calculator/test.jsonl"
    data = [f"data.train={rows}", f"data.eval={rows}"] if recipe == "alfworld" else []
    assert load_config(EXAMPLES / recipe / "qwen3-4b.yaml", data).model.path.startswith("Qwen/")


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_each_trains_from_end_to_end(recipe, request, tiny, tmp_path, monkeypatch):
    config = EXAMPLES / recipe / "cpu.yaml"
    small = f"model.path={tiny()} run.dir={tmp_path} run.steps=1 data.max_eval_tasks=1"
    small += " cluster.device=cpu"
    small += " rollout.tasks_per_step=2 rollout.group_size=2 algorithm.entropy_coef=0.01"
    small += " model.tool_format=tags"  # as SmolLM2 gets, whose template has no tools
    if recipe in ("retool", "swe"):
        request.getfixturevalue("needs_bubblewrap")
    if recipe == "alfworld":
        games = request.getfixturevalue("games")
        small += f" data.train={games}/train.jsonl data.eval={games}/test.jsonl"
    if recipe == "harness":  # whose gateway only a real worker starts
        run(config, *small.split())
    else:
        run_without_ray(monkeypatch)
        assert main(["--config-path", str(config), *small.split()]) == 0
    row = read_lines(tmp_path / "metrics.jsonl")[-1]
    assert (row["episodes/failed"], row["eval/failed"]) == (0, 0)
    assert row["logprob_gap/max"] < 1e-3
