import json
import runpy
from pathlib import Path
from types import MappingProxyType

import numpy as np
import pytest

from agentic_rl.cli.from_python.arguments import as_overrides, as_source
from agentic_rl.cli.starter.agent import solve
from agentic_rl.core.errors import UserError


def test_pythons_values_become_plain_ones():
    config = {"a": MappingProxyType({"b": (Path("数据"), np.int64(2), range(2))})}
    assert json.loads(as_source(config)) == {"a": {"b": ["数据", 2, [0, 1]]}}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (None, "should be a path or a mapping"),
        ({"agent": {"path": solve}}, "can also be `agent=`"),
        ({"run": {"steps": {1}}}, "is not a value that YAML can hold"),
    ],
)
def test_a_config_that_no_file_could_hold_is_refused(config, message):
    with pytest.raises(UserError, match=message):
        as_source(config)


@pytest.mark.parametrize("word", ["--help", "run.steps", {"run.steps": 2}])
def test_an_override_is_a_key_and_its_value(word):
    with pytest.raises(UserError, match="an override is one string"):
        as_overrides([word], None)


def test_an_agent_in_a_package_is_named_by_its_module():
    path = "agent.path=agentic_rl.cli.starter.agent:solve"
    assert as_overrides(["run.steps=2"], solve) == ["run.steps=2", path]


def test_an_agent_that_workers_cannot_import_is_refused():
    with pytest.raises(UserError, match="top level of a file"):
        as_overrides([], lambda task, chat: 0)


def test_an_agent_in_a_notebook_is_told_where_to_go(tmp_path):
    (cell := tmp_path / "cell.py").write_text(
        "del __file__\ndef solve(): ...\nas_overrides([], solve)"
    )
    with pytest.raises(UserError, match="%%writefile"):
        runpy.run_path(str(cell), {"as_overrides": as_overrides})
