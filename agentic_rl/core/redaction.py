"""A config as it may be shown to others: to a tracker, or in a report that gets passed around."""

import os
import re
from collections.abc import Iterator
from typing import Any

HIDDEN = "(hidden)"
# Their keys are the user's own, so any text in them may be a secret.
_FREE_FORM = ("options", "chat_template_kwargs", "image_options")
_SECRET_VARIABLE = re.compile("KEY|TOKEN|SECRET|PASSW|CREDENTIAL", re.IGNORECASE)
_SHORTEST_SECRET = 8  # shorter values are settings, as in TOKENIZERS_PARALLELISM=false
_URL = re.compile(r"(\w+://)(?:.*@)?([^/?#]*).*", re.DOTALL)
_UNCLEAR_URL = re.compile(r"://.*[?#].*@", re.DOTALL)  # the @ may end a password, or be in a query


def without_secrets(config: dict[str, Any]) -> dict[str, Any]:
    """Keys may be nested or dotted. `${oc.env:NAME}` can put a variable's value under any."""
    named = set(_key_variables(config))
    values = (v.strip() for k, v in os.environ.items() if k in named or _SECRET_VARIABLE.search(k))
    secrets = [value for value in values if len(value) >= _SHORTEST_SECRET]

    def shown(key: object, value: Any, is_free_form: bool = False) -> Any:
        is_free_form = is_free_form or str(key).rpartition(".")[2] in _FREE_FORM
        if isinstance(value, dict):
            return {name: shown(name, inner, is_free_form) for name, inner in value.items()}
        if isinstance(value, list):
            return [shown(key, inner, is_free_form) for inner in value]
        if any(secret in str(value) for secret in secrets):
            return HIDDEN
        if not isinstance(value, str):
            return value
        return HIDDEN if is_free_form or _UNCLEAR_URL.search(value) else _URL.sub(r"\1\2", value)

    return shown("", config)


def _key_variables(section: dict[str, Any]) -> Iterator[str]:
    for key, value in section.items():
        if isinstance(value, dict):
            yield from _key_variables(value)
        elif str(key).endswith("api_key_env"):
            yield str(value)
