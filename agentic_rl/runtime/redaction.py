"""Which environment variables hold secrets, and text without them.

Messages to a model, failures, the console and stored records each pass through here once. Hiding
is one string search for each secret, so it is linear in the text.
"""

import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from typing import Any, NamedTuple, TextIO, TypeVar
from urllib.parse import quote, quote_plus, unquote

from agentic_rl.runtime.log import logger

HIDDEN = "(hidden)"
# Lists of variables' names, with commas. They are variables, so every process of a run has them.
SECRETS, NOT_SECRETS = "AGENTIC_RL_SECRETS", "AGENTIC_RL_NOT_SECRETS"

_SURE_NAME = re.compile(
    r"((API|ACCESS|PRIVATE|APP)_?KEYS?|(API|AUTH|ACCESS)_?TOKENS?|SECRETS?|CREDENTIALS?"
    r"|PASS(WORD|WD|PHRASE))(_|\d|$)"
)
# These also end names such as ANSWER_KEY and EOS_TOKEN, so the value decides.
_LIKELY_NAME = re.compile(
    r"(TOKEN|_PWD|(^|_)(KEYS?|PASS|PAT|AUTH(ORIZATION)?|COOKIE|DSN|WEBHOOK(_URL)?|[AS]K))_?\d*$"
)
_POSSIBLE_NAME = re.compile(r"(^|_)(KEY|TOKEN)_")  # as in HF_TOKEN_WRITE, or TOKEN_LIMIT
_SETTING_NAME = re.compile(r"_(FILE|PATH|DIR|ENV|NAME|HEADER|MODE|TYPE)$")  # about a secret
_ISSUED_KEY = re.compile(r"(sk-|hf_|gh[pos]_|github_pat_|AIza|xox[bp]-)[\w-]*[A-Za-z0-9]{20}[\w-]*")
_RANDOM_RUN = re.compile(r"[A-Za-z0-9]{16}")
_WORD_OR_NUMBER = re.compile(r"[A-Z]?[a-z]{1,11}|[A-Z]{1,11}|[\d.,_-]{1,11}")
_FIELDS_OR_MARKUP = re.compile(r"[a-z]{1,12}\d?([_., ]+[a-z]{1,12}\d?)*|\W*[<\[].*[>\]]\W*")
_SHORTEST_IN_TEXT = 8
# No part can run on over another's start, so a search is linear.
CREDENTIAL_IN_URL = re.compile(
    r"(://[^\s/:@]*:(?=[^\s/]*@)"
    r"|[?&][\w-]{0,24}(?:key|token|secret|password|sig|signature)=)"
    r"((?<=:)[^\s/]+(?=@)|(?<==)[^\s&#'\"<>]+)",
    re.IGNORECASE,
)
_CREDENTIAL_IN_HEADER = re.compile(
    r"(\bBearer |(?:authorization|api[-_]?key)['\"]?: b?['\"]?(?:Basic )?)[\w.~+/=-]{16,}",
    re.IGNORECASE,
)
_VARIABLE_READ = re.compile(r"\$\{\s*oc\.env\s*:\s*['\"]?(\w+)")
# Their keys are the user's own, so any text in them may be a secret.
_FREE_FORM = ("options", "chat_template_kwargs", "image_options", "extra_body", "engine_options")
_URL = re.compile(r"(://)(?:.*@)?([^/?#]*).*", re.DOTALL)
_UNCLEAR_URL = re.compile(r"://[^?#]*[?#].*@", re.DOTALL)  # the @ may end a password, or not

_Value = TypeVar("_Value")


def is_secret(name: str, value: str) -> bool:
    """Whether a variable, or a config's key, of this name and value holds a secret."""
    value = value.strip()
    if not value or name in (SECRETS, NOT_SECRETS, *_listed(NOT_SECRETS)):
        return False
    if name in _listed(SECRETS) or _ISSUED_KEY.fullmatch(value) or any(_in_urls(value)):
        return True
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|\W", "_", name).upper()
    if _SURE_NAME.search(name):
        is_likely = True
    elif _LIKELY_NAME.search(name):
        is_likely = could_be_random(value) and not _FIELDS_OR_MARKUP.fullmatch(value)
    else:
        is_likely = bool(_POSSIBLE_NAME.search(name) and _RANDOM_RUN.search(value))
    return is_likely and not _SETTING_NAME.search(name) and not _is_path(value)


def could_be_random(value: str) -> bool:
    """False for a plain word or a small number, which any text may hold by chance."""
    return len(value) > 5 and not _WORD_OR_NUMBER.fullmatch(value)


def secret_variables() -> dict[str, str]:
    """This process's variables that hold secrets, with those that were declared first."""
    return dict(_known().variables)


def declare_secret(name: str) -> None:
    """Treat this variable as a secret whatever its name, here and in processes started later."""
    if name not in (names := _listed(SECRETS)):
        os.environ[SECRETS] = ",".join([*names, name])


def declare_secrets(tree: Any, key: str = "") -> None:
    """Declare the variables that a config uses as secrets, whatever they are called.

    Those are what an `api_key_env` names, and what is read under a key such as `password`.
    """
    if isinstance(tree, dict | list):
        for name, value in tree.items() if isinstance(tree, dict) else ((key, v) for v in tree):
            declare_secrets(value, str(name))
    elif isinstance(tree, str):
        if key.endswith("api_key_env") and tree in os.environ:
            declare_secret(tree)
        for name in _VARIABLE_READ.findall(tree):
            value = os.environ.get(name, "")
            if is_secret(name, value) or is_secret(key, value):
                declare_secret(name)


def secrets_in(text: str) -> list[str]:
    """The names of the variables whose secrets the text holds."""
    return sorted({name for spelling, name in _known().spellings if spelling in text})


def redacted(value: _Value) -> _Value:
    """A text or a JSON-like value with each variable's secret hidden, and nothing else changed."""
    spellings = _known().spellings
    return _each_text(value, lambda text: _hide(text, spellings)) if spellings else value


def redacted_prompt(value: _Value) -> _Value:
    """As `redacted`, for what a model is about to read. The user is told once for each variable."""
    if not (spellings := _known().spellings):
        return value

    def hide(text: str) -> str:
        if (hidden := _hide(text, spellings)) is not text:
            for name in secrets_in(text):
                _tell_of_hiding(name)
        return hidden

    return _each_text(value, hide)


def redacted_error(text: str) -> str:
    """As `redacted`, and also without credentials in URLs and headers that no variable holds."""
    text = CREDENTIAL_IN_URL.sub(_without_credential, redacted(text))
    return _CREDENTIAL_IN_HEADER.sub(rf"\1{HIDDEN}", text)


def redact_console() -> None:
    """Hide secrets in all that this process prints or logs from now on, its last traceback too."""
    for stream, hide in ((sys.stdout, redacted), (sys.stderr, redacted_error)):
        if stream and not isinstance(stream.write, _RedactingWrite):
            # In place, as log handlers hold on to the stream that they were made with.
            stream.write = _RedactingWrite(stream, hide)  # type: ignore[method-assign]


def without_secrets(config: dict[str, Any]) -> dict[str, Any]:
    """A config, nested or with dotted keys, as a tracker, a report or a warning may show it."""
    declare_secrets(config)

    def shown(key: object, value: Any, is_free_form: bool = False) -> Any:
        is_free_form = is_free_form or str(key).rpartition(".")[2] in _FREE_FORM
        if isinstance(value, dict):
            return {name: shown(name, inner, is_free_form) for name, inner in value.items()}
        if isinstance(value, list):
            return [shown(key, inner, is_free_form) for inner in value]
        if secrets_in(str(value)):
            return HIDDEN
        if not isinstance(value, str):
            return value
        return HIDDEN if is_free_form or _UNCLEAR_URL.search(value) else _URL.sub(r"\1\2", value)

    return {key: shown(key, value) for key, value in config.items()}


class _Known(NamedTuple):
    variables: dict[str, str]
    spellings: list[tuple[str, str]]  # each with its variable's name, the longest first


def _known() -> _Known:
    """The secrets as of now, since an agent may load keys at any time.

    The raw table is copied at once, and is not decoded.
    """
    return _read_variables(tuple(vars(os.environ)["_data"].items()))


@lru_cache(maxsize=1)
def _read_variables(raw: tuple[tuple[bytes, bytes], ...]) -> _Known:
    given, declared = {os.fsdecode(k): os.fsdecode(v) for k, v in raw}, _listed(SECRETS)
    names = sorted(given, key=lambda name: (name not in declared, name))
    variables = {name: given[name].strip() for name in names if is_secret(name, given[name])}
    spellings = [(text, name) for name, value in variables.items() for text in _spellings(value)]
    return _Known(variables, sorted(spellings, key=lambda pair: -len(pair[0])))


def _spellings(value: str) -> set[str]:
    """A secret and its parts, such as a URL's password or one key of several, also as escaped."""
    parts = [part for part in re.split(r"[\s,;\"']+", value) if _RANDOM_RUN.search(part)]
    passwords = [form for found in _in_urls(value) for form in (found, unquote(found))]
    return {
        spelling
        for text in (value, *parts, *passwords)
        if len(text) >= _SHORTEST_IN_TEXT and could_be_random(text)
        for spelling in (text, repr(text)[1:-1], json.dumps(text)[1:-1], *_url_forms(text))
    }


def _url_forms(text: str) -> tuple[str, ...]:
    raw = os.fsencode(text)
    return quote(raw), quote(raw, safe=""), quote_plus(raw)


def _in_urls(value: str) -> Iterator[str]:
    for found in CREDENTIAL_IN_URL.finditer(value if re.match(r"[\w+.:-]+://", value) else ""):
        if found[1].startswith(":") or could_be_random(found[2]):
            yield found[2]


def _is_path(value: str) -> bool:
    """Whether a value is a path. A key in base64 may also begin with a slash."""
    return value.startswith(("~/", "./")) or (value.startswith("/") and os.path.lexists(value))


def _listed(variable: str) -> list[str]:
    return os.environ.get(variable, "").replace(",", " ").split()


def _hide(text: str, spellings: list[tuple[str, str]]) -> str:
    for spelling, name in spellings:
        if spelling in text:
            text = text.replace(spelling, f"(hidden:{name})")
    return text


def _without_credential(found: re.Match[str]) -> str:
    """The match with its credential hidden. A placeholder, as in a traceback's source, stays."""
    return found[0] if found[2].startswith(("(hidden", "{", "$")) else found[1] + HIDDEN


def _each_text(value: _Value, change: Callable[[str], str]) -> _Value:
    def changed(item: Any) -> Any:
        if isinstance(item, str):
            return change(item)
        if isinstance(item, dict):
            return {changed(key): changed(inner) for key, inner in item.items()}
        return type(item)(map(changed, item)) if type(item) in (list, tuple) else item

    result: _Value = changed(value)
    return result


@cache
def _tell_of_hiding(name: str) -> None:
    logger.warning(
        f"a message held the secret in {name}, so the model reads (hidden:{name}) in its "
        f"place. If it is no secret, set {NOT_SECRETS}={name}"
    )


class _RedactingWrite:
    def __init__(self, stream: TextIO, hide: Callable[[str], str]) -> None:
        self._write, self._hide = stream.write, hide

    def __call__(self, text: str) -> int:
        # Libraries write bytes to see whether a stream takes them.
        self._write(self._hide(text) if isinstance(text, str) else text)
        return len(text)
