import asyncio
import sys
from dataclasses import replace

import pytest

from agentic_rl.agent_runners import AgentSettings, UserAgent, load_agent
from agentic_rl.agents.config import AgentConfig
from agentic_rl.errors import UserError
from agentic_rl.gateway.config import GatewayConfig
from tests.support.scripted import group_request, rollout_config, scripted_policy

PLUGIN = """
from agentic_rl import BaseEngineWrapper
class Base(BaseEngineWrapper): ...
class Mine(Base):
    def generate_agent_trajectories_async(self, tasks): ...
"""


@pytest.fixture(autouse=True)
def own_import_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def test_a_file_can_import_its_neighbour_and_shadows_no_package(tmp_path):
    (tmp_path / "neighbour_of_agent.py").write_text("VALUE = 4")
    source = "from neighbour_of_agent import VALUE\nasync def solve(task, chat, n=VALUE): ..."
    (tmp_path / "json.py").write_text(source)
    assert load_agent(f"{tmp_path}/json.py:solve").__defaults__ == (4,)
    assert hasattr(sys.modules["json"], "loads")


def test_a_module_in_the_working_directory(tmp_path, monkeypatch):
    (tmp_path / "module_agent.py").write_text("async def solve(task, chat): ...")
    monkeypatch.chdir(tmp_path)
    assert load_agent("module_agent:solve").__name__ == "solve"


@pytest.mark.parametrize("name", ["", ":Mine"])
def test_a_plugin_needs_no_name(tmp_path, name):
    (tmp_path / "my-plugin.v2.py").write_text(PLUGIN)
    assert load_agent(f"{tmp_path}/my-plugin.v2.py{name}").__name__ == "Mine"


@pytest.mark.parametrize(
    ("source", "name", "message"),
    [
        ("async def solve(task, chat): ...", ":sovle", "did you mean solve"),
        ("async def solve(task, chat): ...", "", "name the agent"),
        ("async def solve(task): ...", ":solve", "must be `async def solve"),
        ("\nimport no_such_package", ":solve", r"(?s)line 2.*no_such_package"),
        ("def (", ":solve", "SyntaxError"),
        (PLUGIN, ":Base", "defines generate_agent_trajectories_async"),
        (PLUGIN + "class Other(Mine): ...", "", "has 2 BaseEngineWrapper subclasses"),
    ],
)
def test_what_is_wrong_is_named(tmp_path, source, name, message):
    (tmp_path / "faulty.py").write_text(source)
    with pytest.raises(UserError, match=message):
        load_agent(f"{tmp_path}/faulty.py{name}")


WITH_SETUP = """
import asyncio
from agentic_rl.runtime.service_calls import noted_outage

EVENTS = []

async def setup(size):
    EVENTS.append("up")
    yield {"pool": [size]}
    EVENTS.append("down")

async def solve(task, chat, pool, words=("hi",)):
    assert EVENTS == ["up"]
    words.append("edited")
    pool.append(len(words))
    assert len(pool) != 3
    await chat.complete([{"role": "user", "content": "?"}])
    chat.log(step=chat.step)

async def rank(task, episodes, pool):
    episodes[0].messages.clear()
    if task["fault"] == "outage":
        noted_outage(ConnectionError("down"))
    if task["fault"] == "hang":
        await asyncio.sleep(60)
    return {"": [{"place": n, "size": pool[0]} for n in range(len(episodes))], "short": [1]}.get(
        task["fault"], [1, float("nan")] if task["fault"] == "nan" else [1, 1]
    )

def plain(task, episodes): ...
"""
USUAL_KEYS = {"setup": "setup", "group_reward": "rank", "options": {"size": 5, "words": []}}


def user_agent(folder, source=WITH_SETUP, **keys):
    (file := folder / "own.py").write_text(source)
    keys = {"path": "solve", **keys}
    paths = {k: f"{file}:{v}" for k, v in keys.items() if v and isinstance(v, str)}
    return UserAgent(AgentSettings(AgentConfig(**keys | paths), GatewayConfig()))


def run_group(agent, task, size=3):
    async def run():
        async with agent.running(scripted_policy(), rollout_config()) as runner:
            return await runner.run([replace(group_request(size=size), task=task, step=7)])

    return asyncio.run(run())[0].episodes


def test_options_a_resource_and_a_group_reward(tmp_path):
    agent = user_agent(tmp_path, **USUAL_KEYS)
    events = agent._agent.__globals__["EVENTS"]
    assert not events
    first, failed, last = run_group(agent, {"fault": ""})
    assert events == ["up", "down"]
    assert (first.reward, failed.failure.cause, last.reward) == (5, "AssertionError", 6)
    assert (last.reward_parts, last.metrics) == ({"place": 1, "size": 5}, {"step": 7})
    assert len(first.messages) == 2
    assert agent._settings.config.options["words"] == []


@pytest.mark.parametrize(
    ("fault", "detail"),
    [("outage", "down"), ("hang", "did not finish"), ("short", "each of the 2"), ("nan", "finite")],
)
def test_a_group_reward_that_fails_gives_no_reward(tmp_path, fault, detail):
    episodes = run_group(user_agent(tmp_path, **USUAL_KEYS, timeout_s=0.3), {"fault": fault})
    assert [episode.reward for episode in episodes] == [None] * 3
    assert episodes[0].failure.cause == "group_reward"
    assert detail in episodes[0].failure.detail


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"options": {"size": 1, "wrods": []}}, "wrods is no argument of .*did you mean words"),
        ({"options": {}}, "agent.setup needs the argument size"),
        ({"setup": None, "options": {}}, "agent.path needs the argument pool"),
        ({"setup": "rank"}, "that has one `yield`"),
        ({"group_reward": "plain"}, "must be `async def rank"),
    ],
)
def test_functions_that_do_not_fit_together_are_refused_at_once(tmp_path, keys, message):
    with pytest.raises(UserError, match=message):
        user_agent(tmp_path, **USUAL_KEYS | keys)


@pytest.mark.parametrize(
    ("given", "message"),
    [("1 / 0", "(?s)setup failed.*ZeroDiv"), ("[]", "must yield"), ('{"poll": 1}', "mean pool")],
)
def test_a_faulty_set_up_stops_the_run(tmp_path, given, message):
    agent = user_agent(tmp_path, WITH_SETUP.replace('{"pool": [size]}', given), **USUAL_KEYS)
    with pytest.raises(UserError, match=message):
        run_group(agent, {})


VERL_ROW = {
    "data_source": "sums",
    "prompt": [{"role": "user", "content": "1 + 1?"}],
    "reward_model": {"ground_truth": "2"},
    "extra_info": {"index": 4},
}


@pytest.mark.parametrize(
    ("source", "metrics"),
    [
        (
            "import signal\n"
            "def score(solution_str, ground_truth, bonus=0):\n"
            "    print(signal.signal(signal.SIGALRM, print))  # only a main thread may\n"
            "    return int(ground_truth) + bonus",
            {},
        ),
        (
            "async def score(data_source, solution_str, ground_truth, extra_info=None, **more):\n"
            "    return {'score': 2 + more['bonus'], 'acc': True, 'pred': 'a', **extra_info}",
            {"acc": 1, "index": 4, "num_turns": 2},
        ),
    ],
)
def test_verls_reward_function_needs_no_agent(tmp_path, source, metrics):
    agent = user_agent(tmp_path, source, path="score", options={"bonus": 1})
    [episode] = run_group(agent, VERL_ROW, size=1)
    assert (episode.reward, episode.reward_parts, episode.metrics) == (3, {}, metrics)
    assert "reward_model.ground_truth" in run_group(agent, {"prompt": "?"})[0].failure.detail


@pytest.mark.parametrize(
    ("fault", "detail"), [("1 / 0", "ZeroDivisionError"), ("os._exit(3)", "status 3")]
)
def test_a_fault_in_verls_reward_function_is_no_score(tmp_path, fault, detail):
    source = f"import os\ndef score(solution_str, ground_truth): return {fault}"
    episodes = run_group(user_agent(tmp_path, source, path="score"), VERL_ROW)
    assert all(detail in episode.failure.detail for episode in episodes)
