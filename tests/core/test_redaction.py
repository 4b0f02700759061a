import pytest

from agentic_rl.core.redaction import HIDDEN, without_secrets

SECRET = "sk-0123456789"


def test_settings_stay_as_they_are(monkeypatch):
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "cpu")  # too short for a secret
    config = {"trainer.lr": 1e-2, "cluster": {"device": "cpu"}, "data.eval": None}
    assert without_secrets(config) == config


@pytest.mark.parametrize("variable", ["MY_TOKEN", "ACME"])
def test_a_secret_variable_is_hidden_under_any_key(monkeypatch, variable):
    monkeypatch.setenv(variable, SECRET)
    config = {"model": {"api_key_env": "ACME"}, "trackers.run_name": f"run-{SECRET}"}
    assert without_secrets(config) == config | {"trackers.run_name": HIDDEN}


def test_text_under_the_users_own_keys_is_hidden():
    shown = without_secrets(
        {"algorithm.options": {"db": {"login": SECRET, 1: 5}, "more": [SECRET]}}
    )
    assert shown == {"algorithm.options": {"db": {"login": HIDDEN, 1: 5}, "more": [HIDDEN]}}


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        (f"https://me:{SECRET}@api.example:8/v1?key={SECRET}", "https://api.example:8"),
        (f"https://api.example/v1?user=me@corp.example&sig={SECRET}", HIDDEN),
        (f"https://me:{SECRET}#1@api.example", HIDDEN),
    ],
)
def test_a_url_keeps_at_most_its_host(url, shown):
    assert without_secrets({"model.base_url": url}) == {"model.base_url": shown}
