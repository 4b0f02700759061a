import importlib.util
import sys

import pytest

from agentic_rl.hubs.program import find_python
from tests.support.hubs import hub


@pytest.fixture(scope="session")
def needs_hub():
    def check(name):
        is_apart = str(find_python(hub(name, "any"))) != sys.executable
        if not (is_apart or importlib.util.find_spec(name)):
            pytest.skip(f"{name} is absent; script/test.sh installs it")

    return check
