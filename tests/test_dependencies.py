"""A library's private names can change in any release, so its releases must be bounded."""

import re
from importlib.metadata import version

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

from tests.support.jobs import REPOSITORY

tomllib = pytest.importorskip("tomllib")
DISTRIBUTIONS = {"hydra": "hydra-core", "megatron": "megatron-core", "torch_npu": "torch-npu"}


def test_a_library_whose_private_names_are_used_is_held_to_its_tested_release():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    declared = map(
        Requirement, project["dependencies"] + project["optional-dependencies"]["ascend"]
    )
    ranges = {requirement.name: requirement.specifier for requirement in declared}
    source = "".join(file.read_text() for file in (REPOSITORY / "agentic_rl").rglob("*.py"))
    imported = re.findall(r"(?m)^ *from (\w+)(?:\.\w+)*(?:\._[a-zA-Z]| import .*\b_[a-z])", source)
    names = {DISTRIBUTIONS.get(name, name) for name in (*imported, "megatron")} - {"agentic_rl"}
    assert {"ray", "torch", "hydra-core"} < names
    for name in names:
        if not any(clause.operator == "==" for clause in ranges[name]):
            tested = Version(version(name))
            assert f"{tested.major}.{tested.minor + 1}.0" not in ranges[name], name
