import pytest

from agentic_rl.agents.library import read_library
from agentic_rl.errors import UserError


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gbk"])
def test_however_it_was_saved(encoding, tmp_path):
    (tmp_path / "experiences.json").write_text('{\r\n"G0": "先检查单位"\r\n}', encoding)
    assert read_library(tmp_path) == {"G0": "先检查单位"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"G0": "a",\n', "line 2"),
        ('{"G0": "a", "G0": "b"}', "G0 is used twice"),
        ('{"operations": [], "new_experiences": {}}', "operations must be text"),
        ('["a"]', "must be an object"),
    ],
)
def test_what_is_no_library(text, cause, tmp_path):
    (file := tmp_path / "mine.json").write_text(text)
    with pytest.raises(UserError, match=f"mine.json.*{cause}"):
        read_library(file)
