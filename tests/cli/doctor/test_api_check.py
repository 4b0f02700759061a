import os

import pytest

from agentic_rl.cli.main import main
from tests.support.services import completion, service

KEY = "sk-0123456789abcdefghij"


@pytest.mark.parametrize(
    ("answers", "status", "said"),
    [
        ([completion("ready")] * 5, 0, "4 calls at once: answered"),
        ([(401, {"error": {"message": f"bad {KEY}"}})], 1, "refuses the key"),
        ([completion("ready")] * 3 + [(429, {})] * 2, 1, "2 failed: it is rate-limited"),
    ],
)
def test_it_names_the_cause_and_not_the_key(answers, status, said, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.chdir(tmp_path)
    script = iter(answers)
    with service(lambda _: next(script)) as (url, heard):
        lines = f'# mine\r\nexport DASHSCOPE_API_KEY = "{KEY}"\r\n{KEY} oops\r\nQWEN_BASE_URL={url}'
        (tmp_path / ".env").write_text(lines, "utf-16")
        assert main(["doctor", "--model", "qwen"]) == status
    output = "".join(capsys.readouterr())
    assert (said in output, KEY in output, ".env, line 3" in output) == (True, False, True)
    assert (heard[0][0]["Authorization"], heard[0][1]["model"]) == (f"Bearer {KEY}", "qwen-plus")


def test_an_unknown_profile(capsys):
    assert main(["doctor", "--model", "deepseek-reasoner"]) == 1
    assert "deepseek:deepseek-reasoner" in capsys.readouterr().err
