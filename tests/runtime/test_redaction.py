import io
import json
import logging
import sys
from urllib.parse import urlencode

import pytest

from agentic_rl.runtime.redaction import (
    HIDDEN,
    NOT_SECRETS,
    SECRETS,
    declare_secret,
    redact_console,
    redacted,
    redacted_error,
    redacted_prompt,
    secret_variables,
    without_secrets,
)

SECRET = "sk-0123456789"
RANDOM = "Zq81mXw07LpK3vBn55Tc"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("SEARCH_API_KEY", "made-up-value"),
        ("OPENAI_API_KEY_2", SECRET),
        ("HF_TOKEN", "hf_a-secret-of-the-users"),
        ("HF_TOKEN_WRITE", RANDOM),
        ("serperKey", SECRET),
        ("PGPASSWORD", "correct horse battery"),
        ("MYSQL_PWD", "hunter2hunter2"),
        ("AWS_SECRET_ACCESS_KEY", f"/{RANDOM}+x"),
        ("HUAWEICLOUD_SDK_SK", RANDOM),
        ("DATABASE_URL", f"postgres://me:{SECRET}@db/main"),
        ("SEARCH", f"https://search.example/?q=a&api_key={SECRET}"),
        ("ANYTHING", f"sk-proj-{RANDOM}"),
    ],
)
def test_a_secret_is_known_by_its_name_or_its_form(monkeypatch, name, value):
    monkeypatch.setenv(name, value + "\n")
    assert secret_variables()[name] == value
    assert redacted(f"a {value}, b") == f"a (hidden:{name}), b"


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("MAX_TOKENS", "4096"),
        ("MAX_NEW_TOKENS", "100000000"),
        ("TOKENIZERS_PARALLELISM", "false"),
        ("TOKENIZER", "Qwen/Qwen2.5-7B-Instruct"),
        ("TOKEN_LIMIT", "1,000,000"),
        ("EOS_TOKEN", "<|endoftext|>"),
        ("PROMPT_KEY", "question"),
        ("ANSWER_KEY", "reward_model.ground_truth"),
        ("HF_TOKEN_PATH", "/nowhere/huggingface/token"),
        ("GOOGLE_APPLICATION_CREDENTIALS", __file__),
        ("MONKEY", "capuchin-2024"),
        ("PWD", "/nowhere/project-1"),
        ("RAY_AUTH_MODE", "token"),
        ("HF_ENDPOINT", "https://mirror.example:8443/a@b?sortkey=name"),
    ],
)
def test_a_setting_is_no_secret(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert name not in secret_variables()
    assert redacted(f"{name}={value}") == f"{name}={value}"


@pytest.mark.parametrize("value", ["postgres", "Password", "EMPTY", "12345678", "sk-1"])
def test_a_secret_that_any_text_might_hold_is_left_in_text(monkeypatch, value):
    monkeypatch.setenv("DB_PASSWORD", value)
    assert "DB_PASSWORD" in secret_variables()
    assert redacted(f"use {value} here") == f"use {value} here"


def test_the_user_has_the_last_word(monkeypatch):
    monkeypatch.setenv("ACME", "acme-0001")
    monkeypatch.setenv("SECRET_FLAG", "flag{0001}")
    monkeypatch.setenv(SECRETS, "OTHER")
    assert redacted("acme-0001 flag{0001}") == "acme-0001 (hidden:SECRET_FLAG)"
    declare_secret("ACME")
    monkeypatch.setenv(NOT_SECRETS, "ONE, SECRET_FLAG")
    assert redacted("acme-0001 flag{0001} OTHER,ACME") == "(hidden:ACME) flag{0001} OTHER,ACME"


def test_escaped_spellings_and_parts_are_hidden(monkeypatch):
    monkeypatch.setenv("A_PASSWORD", password := 'pä"ss\\w/rd +1')
    monkeypatch.setenv("API_KEYS", f"{RANDOM}1,{RANDOM}2")
    monkeypatch.setenv("https_proxy", "http://me:made%2Fup-1@proxy.example")
    assert redacted(json.dumps([password])) == '["(hidden:A_PASSWORD)"]'
    assert redacted(repr([password])) == "['(hidden:A_PASSWORD)']"
    assert redacted(urlencode({"p": password})) == "p=(hidden:A_PASSWORD)"
    assert redacted(f"{RANDOM}2 made/up-1") == "(hidden:API_KEYS) (hidden:https_proxy)"


def test_a_value_is_copied_with_its_types(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", SECRET)
    value, hidden = {"a": [(SECRET, 1.5)], SECRET: None}, "(hidden:MY_TOKEN)"
    assert redacted(value) == {"a": [(hidden, 1.5)], hidden: None}
    assert value["a"] == [(SECRET, 1.5)]


def test_the_user_is_told_once_that_a_prompt_was_changed(monkeypatch, warnings):
    monkeypatch.setenv("TOLD_ONCE_TOKEN", SECRET)
    assert redacted_prompt(["plain"]) == ["plain"]
    assert not warnings
    assert redacted_prompt([SECRET, SECRET]) == ["(hidden:TOLD_ONCE_TOKEN)"] * 2
    [warning] = warnings
    assert f"{NOT_SECRETS}=TOLD_ONCE_TOKEN" in warning


@pytest.mark.parametrize(
    "text",
    [
        "429 for url 'http://search.invalid/?q=a&api_key={}' after 3 tries",
        "cannot reach redis://:{}@cache:6379/0",
        "{{'Authorization': 'Bearer {}'}}",
        "{{'x-api-key': '{}'}}",
    ],
)
def test_only_an_error_loses_credentials_that_no_variable_holds(text):
    assert redacted_error(text.format(RANDOM)) == text.format(HIDDEN)
    assert redacted(text.format(RANDOM)) == text.format(RANDOM)


def test_an_error_keeps_all_else(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", SECRET)
    text = 'get(f"http://a:8/b@c?max_tokens=5&key={key}")\nKeyError: api_key; send a Bearer token'
    assert redacted_error(text) == text
    assert redacted_error(f"http://a?key={SECRET}") == "http://a?key=(hidden:MY_TOKEN)"


@pytest.mark.parametrize("piece", ["://a:", ":", "?key", "&", "a", "Bearer ", "://a:@"])
def test_a_long_text_of_near_misses_is_searched_once(piece):
    """A quadratic search of these would not end."""
    text = "://a:" + piece * 400_000
    assert redacted_error(text) == text


def test_the_console_hides_secrets_from_prints_and_from_earlier_log_handlers(monkeypatch):
    for name in ("stdout", "stderr"):
        monkeypatch.setattr(sys, name, io.StringIO())
    logger = logging.Logger("early")
    logger.addHandler(logging.StreamHandler())
    redact_console()
    monkeypatch.setenv("MY_TOKEN", SECRET)
    print("got", SECRET)
    logger.error("%s for http://a?key=%s", SECRET, RANDOM)
    assert sys.stdout.getvalue() == "got (hidden:MY_TOKEN)\n"
    assert sys.stderr.getvalue() == f"(hidden:MY_TOKEN) for http://a?key={HIDDEN}\n"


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
