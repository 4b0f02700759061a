import re

from pydantic_core import PydanticUndefined
from yaml import safe_load

from agentic_rl.config.schema import defaults
from tests.support.jobs import REPOSITORY


def test_the_docs_give_every_key_with_its_default():
    page = (REPOSITORY / "docs/configuration.md").read_text()
    rows = dict(re.findall(r"^\| `(\w+\.\w+)` \| (.*?) \|", page, re.MULTILINE))
    assert list(rows) == list(defaults())
    for key, default in defaults().items():
        if default is not PydanticUndefined:
            expected = list(default) if isinstance(default, tuple) else default
            assert safe_load(rows[key].strip("`")) == expected, key
