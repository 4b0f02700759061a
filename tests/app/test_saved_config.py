import pytest
import yaml

from agentic_rl.app.saved_config import with_current_secrets, with_references
from agentic_rl.config.compose import compose
from agentic_rl.runtime.redaction import SECRETS, secret_variables

OLD, NEW = "made-up-old-4f9a7c21", "made-up-new-b83e55d0"


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setenv(SECRETS, "")
    return lambda values: compose(tmp_path / "config", [], yaml.safe_dump(values))


@pytest.mark.parametrize(
    ("variable", "secret", "written"),
    [
        ("SEARCH_API_KEY", OLD, {"a": [{"url": "https://s.example/${oc.env:SEARCH_API_KEY}/x"}]}),
        ("SEARCH_API_KEY", OLD + "\n", {"a": "${oc.env:SEARCH_API_KEY}"}),
        ("SEARCH_API_KEY", OLD, {"a": r"\${kept} \\${oc.env:SEARCH_API_KEY} \\\${b} \n"}),
        ("ACME", OLD, {"api_key": "${oc.env:ACME}"}),
        ("ACME", OLD, {"api_key_env": "ACME", "a": "${oc.env:ACME}"}),
        ("DB", f"postgres://me:{OLD}@db", {"a": "${oc.env:DB}"}),
        ("DB_PASSWORD", "hunter2", {"login": "${oc.env:DB_PASSWORD}"}),
        ("DB_PASSWORD", "postgres", {"user": "postgres", "password": "${oc.env:DB_PASSWORD}"}),
        ("DB_PASSWORD", "postgres", {"a": "postgres://postgres:${oc.env:DB_PASSWORD}@db"}),
    ],
)
def test_a_secret_is_saved_as_it_was_written(load, monkeypatch, variable, secret, written):
    monkeypatch.setenv("ANOTHER_API_KEY", secret)
    monkeypatch.setenv(variable, secret)
    resolved = load(written)
    assert secret.strip() in str(resolved)
    assert variable in secret_variables()
    assert with_references(resolved) == written


def test_other_variables_are_saved_resolved(load, monkeypatch):
    values = {"MAX_TOKENS": "4096", "PROMPT_KEY": "ground_truth", "SCRATCH": "/scratch/job-1234"}
    for name, value in (values | {"OPENAI_API_KEY": "none"}).items():
        monkeypatch.setenv(name, value)
    written = {name: f"${{oc.env:{name}}}" for name in values} | {"mode": "none"}
    assert with_references(load(written)) == values | {"mode": "none"}


@pytest.mark.parametrize("secret", [OLD, "${oc.env:SEARCH_API_KEY}"], ids=["old run", "new run"])
def test_a_rotated_key_is_no_change_and_any_other_is(monkeypatch, secret):
    monkeypatch.setenv("SEARCH_API_KEY", NEW)
    saved = {"options": {"urls": [f"https://a/{secret}/v1"], "n": 1}, "text": r"\${a}"}
    same = {"options": {"urls": [f"https://a/{NEW}/v1"], "n": 1}, "text": "${a}"}
    assert with_current_secrets(saved, same) == same
    other = {"options": {"urls": [f"https://b/{NEW}/v1"], "n": 2}, "text": "c"}
    assert with_current_secrets(saved, other) == saved
