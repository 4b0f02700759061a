import sys

import pytest

from agentic_rl.agent_runners import load_agent
from agentic_rl.errors import UserError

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
