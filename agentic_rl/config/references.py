"""Secrets in a config: a run saves `${oc.env:NAME}` in their place, and may resume with others."""

import os
import re
from typing import Any

from agentic_rl.runtime.redaction import (
    CREDENTIAL_IN_URL,
    could_be_random,
    is_secret,
    secret_variables,
    secrets_in,
)

_MARK = "\0"  # no variable can hold it


def with_references(values: Any, key: str = "") -> Any:
    """A config's values as a run saves them. Loaded with the same variables, they are the same."""
    if isinstance(values, dict):
        return {name: with_references(value, str(name)) for name, value in values.items()}
    if isinstance(values, list):
        return [with_references(value, key) for value in values]
    return _as_saved(_pieces(values, key)) if isinstance(values, str) else values


def with_current_secrets(saved: Any, current: Any, key: str = "") -> Any:
    """Saved values with today's secrets, so that comparing them finds no change in a rotated key.

    `current` is resolved. `saved` has references, or in an old run the secrets of that time.
    """
    if isinstance(saved, dict) and isinstance(current, dict):
        return {n: with_current_secrets(v, current.get(n), str(n)) for n, v in saved.items()}
    if isinstance(saved, list) and isinstance(current, list) and len(saved) == len(current):
        return [with_current_secrets(*pair, key) for pair in zip(saved, current, strict=True)]
    if not (isinstance(saved, str) and isinstance(current, str)):
        return saved
    pieces = _pieces(current, key)
    with_any_secrets = ".+".join(map(re.escape, pieces[::2]))
    is_same = saved == _as_saved(pieces) or re.fullmatch(with_any_secrets, saved, re.DOTALL)
    return current if is_same else saved


def _pieces(text: str, key: str) -> list[str]:
    """Plain text and the names of secret variables, by turns."""
    if _MARK in text:
        return [text]
    for name, secret in sorted(secret_variables().items(), key=lambda pair: -len(pair[1])):
        text = _marked(text, key, secret, f"{_MARK}{name}{_MARK}", os.environ[name])
    return text.split(_MARK)


def _marked(text: str, key: str, secret: str, mark: str, unstripped: str) -> str:
    """A secret that is short or a plain word counts only where a secret would stand."""
    if secrets_in(secret):
        return text.replace(unstripped, mark).replace(secret, mark)
    if text == unstripped and (could_be_random(secret) or is_secret(key, secret)):
        return mark
    return CREDENTIAL_IN_URL.sub(lambda url: url[1] + mark if url[2] == secret else url[0], text)


def _as_saved(pieces: list[str]) -> str:
    """In OmegaConf's syntax, where backslashes count double before a `${`."""
    saved = ""
    for text, name in zip(pieces[::2], [*pieces[1::2], ""], strict=True):
        saved += re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
        if name:
            saved += "\\" * (len(text) - len(text.rstrip("\\"))) + f"${{oc.env:{name}}}"
    return saved
