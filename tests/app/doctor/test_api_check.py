import os

import pytest

from agentic_rl.cli.main import main
from tests.support.remote import thinker, tool_call
from tests.support.services import completion, refusal, service

pytestmark = pytest.mark.usefixtures("no_variables")

KEY = "sk-0123456789abcdefghij"


@pytest.mark.parametrize(
    ("answers", "status", "said"),
    [
        ([completion("ready")] * 6, 0, "only for agents without tools"),
        ([completion("ready")] * 5 + [refusal(400, "no parser")], 0, "takes no tools"),
        (
            [completion(None, tool_calls=[tool_call()])] * 6 + [refusal(400, "lost")],
            1,
            "its result: http",
        ),
        ([(401, {"error": {"message": f"bad {KEY}"}})], 1, "refuses the key"),
        ([completion("ready")] * 3 + [(429, {})] * 2, 1, "2 failed: it is rate-limited"),
    ],
)
def test_it_names_the_cause_and_not_the_key(answers, status, said, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    script = iter(answers)
    with service(lambda _: next(script)) as (url, heard):
        lines = f'# mine\r\nexport DASHSCOPE_API_KEY = "{KEY}"\r\n{KEY} oops\r\nQWEN_BASE_URL={url}'
        (tmp_path / ".env").write_text(lines, "utf-16")
        assert main(["doctor", "--model", "qwen"]) == status
    output = "".join(capsys.readouterr())
    assert (said in output, KEY in output, ".env, line 3" in output) == (True, False, True)
    assert (heard[0][0]["Authorization"], heard[0][1]["model"]) == (f"Bearer {KEY}", "qwen-plus")


def test_it_tries_a_tool_round_trip(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with service(thinker("gemini")) as (url, heard):
        os.environ.update(GEMINI_BASE_URL=url, GEMINI_API_KEY=KEY)
        assert main(["doctor", "--model", "gemini"]) == 0
    assert "a tool call and its result: answered" in capsys.readouterr().out
    assert heard[-1][1]["messages"][-1]["role"] == "tool"


def test_an_unknown_profile(capsys):
    assert main(["doctor", "--model", "deepseek-reasoner"]) == 1
    assert "deepseek:deepseek-reasoner" in capsys.readouterr().err
