"""A run's `config.yaml`, and how it is read after a move of the project, or an upgrade.

It has `${oc.env:NAME}` in the place of each secret, so a run may resume with other keys.
"""

import json
import os
import re
from importlib.metadata import version
from pathlib import Path
from typing import Any, Protocol

import yaml
from pydantic_core import PydanticUndefined, to_jsonable_python

from agentic_rl.compat.mindspeed.tokenized import column_files
from agentic_rl.config.load import VERSIONS_KEY
from agentic_rl.config.paths import NESTED_KEYS, PATH_KEYS
from agentic_rl.config.permissions import SecurityConfig
from agentic_rl.config.schema import Config, defaults, marked
from agentic_rl.core.section import Resume
from agentic_rl.data.shards import is_glob
from agentic_rl.errors import UserError
from agentic_rl.loop.config import RunConfig
from agentic_rl.report.trackers.tracking import TrackersConfig
from agentic_rl.runtime.files import replacing
from agentic_rl.runtime.load_object import split_agent_path
from agentic_rl.runtime.redaction import (
    CREDENTIAL_IN_URL,
    could_be_random,
    is_secret,
    secret_variables,
    secrets_in,
)
from agentic_rl.runtime.run_record import RECORD_FILES, read_record

CONFIG_FILE = "config.yaml"
_FORMAT_VERSION = 1
_PACKAGES = ("agentic_rl", "torch", "transformers", "ray")
# The first release did not record its defaults. These are the ones that have changed since.
_RELEASED_DEFAULTS: dict[str, Any] = {
    "model.api_key_env": "OPENAI_API_KEY",
    "api.timeout_s": 240.0,
    "rollout.max_new_tokens": 256,
    "rollout.eval_temperature": 0.0,
    "rollout.workers": 1,
    "library.max_new_tokens": 4096,
    "trainer.recompute": False,
    "cluster.sync_bucket_mib": 128.0,
}
# What a run did before these keys existed.
_BEFORE_ADDED: dict[str, Any] = {
    "correction.bfloat16": False,
    "data.prompt_column": None,
    "trainer.replay_routes": False,
}
_MARK = "\0"  # no variable can hold it


class AnyConfig(Protocol):
    """What a run directory needs of a job, be it a language model's or an embodied one."""

    @property
    def run(self) -> RunConfig: ...

    @property
    def trackers(self) -> TrackersConfig: ...

    @property
    def security(self) -> SecurityConfig: ...

    @property
    def evaluates(self) -> bool: ...

    def flat(self) -> dict[str, Any]: ...

    def model_dump(self, *, mode: str) -> dict[str, Any]: ...


def save_config(config: Config) -> None:
    write_config(config, [n for own in config.components().values() for n in own.distributions])


def write_config(config: AnyConfig, distributions: list[str]) -> None:
    names = (*_PACKAGES, *distributions)
    versions = {"run_format": _FORMAT_VERSION} | {name: version(name) for name in names}
    record = with_references(config.model_dump(mode="json")) | {VERSIONS_KEY: versions}
    with replacing(config.run.dir / CONFIG_FILE) as scratch:
        scratch.write_text(yaml.safe_dump(record, sort_keys=False, allow_unicode=True), "utf-8")


def saved_values(run_dir: Path) -> dict[str, Any]:
    """The saved config by dotted key. It is empty if the file is missing, damaged or not ours."""
    try:
        sections = yaml.safe_load((run_dir / CONFIG_FILE).read_bytes())
        run_format = sections.pop(VERSIONS_KEY)["run_format"]
        values = {
            f"{s}.{key}": value for s, keys in sections.items() for key, value in keys.items()
        }
    except (OSError, yaml.YAMLError, KeyError, TypeError, AttributeError):
        return {}
    if run_format != _FORMAT_VERSION:
        raise UserError(f"run.dir: {run_dir} has format {run_format}; upgrade agentic_rl to use it")
    return _BEFORE_ADDED | values


def trained_models(values: dict[str, Any]) -> list[str]:
    """The names of the `roles.models` that a config trains, given its values by dotted key."""
    return sorted(name for name, keys in values.get("roles.models", {}).items() if keys["train"])


def overrides_for_saved(file: Path) -> list[str]:
    """If `file` is a run's own config, the overrides that resume that run where it now is."""
    folder = file.resolve().parent
    is_in_a_run = any((folder / name).exists() for name in ("metrics.jsonl", *RECORD_FILES))
    if file.name != CONFIG_FILE or not is_in_a_run or not (saved := saved_values(folder)):
        return []
    today, was = todays_defaults(), str(saved.get("run.dir"))
    values = {key: today[key] for key in outdated(folder, saved) if is_operational(key)}
    if was.startswith("/") and read_record(folder).dir in ("", was):  # or the user has edited it
        paths = (key for key in (*PATH_KEYS, *NESTED_KEYS) if key in saved)
        values |= {key: moved(saved[key], Path(was), folder) for key in paths}
    return [
        f"{key}={_as_override(key, value)}" for key, value in values.items() if value != saved[key]
    ]


def _as_override(key: str, value: Any) -> str:
    is_path = key in PATH_KEYS and isinstance(value, str)
    return value if is_path else json.dumps(value, ensure_ascii=False)


def moved(value: Any, was: Path, now: Path) -> Any:
    """The value with each path that came along with the run's folder changed to its new place."""
    if isinstance(value, dict):
        return {key: moved(inner, was, now) for key, inner in value.items()}
    if isinstance(value, list):
        return [moved(inner, was, now) for inner in value]
    if not isinstance(value, str) or not value.startswith("/"):
        return value
    source, name = split_agent_path(value)
    new = Path(os.path.normpath(now / os.path.relpath(source, was)))
    has_matches = is_glob(new) and next(Path("/").glob(str(new).lstrip("/")), None)
    if not (os.path.lexists(new) or column_files(new) or has_matches):
        return value
    return f"{new}:{name}" if name else str(new)


def with_the_runs_defaults(config: Config) -> Config:
    """A run goes on with the defaults that it began with, wherever they shape what it learns."""
    run_dir = config.run.dir
    if not (run_dir / "checkpoints").exists():
        return config
    kept = {
        key: value
        for key, value in outdated(run_dir, saved_values(run_dir)).items()
        if not is_operational(key) and not _is_given(key, config)
    }
    return config.with_values(kept) if kept else config


def with_todays_defaults(config: Config) -> Config:
    """Returns the config without the old defaults that the run has kept.

    The user did not give those values.
    """
    today, kept = todays_defaults(), outdated(config.run.dir, config.flat())
    is_a_run = kept and saved_values(config.run.dir)
    return config.with_values({key: today[key] for key in kept}) if is_a_run else config


def outdated(run_dir: Path, values: dict[str, Any]) -> dict[str, Any]:
    """Returns the values that were the default when the run began, and are not any more."""
    then, today = defaults_of_run(run_dir), todays_defaults()
    return {k: v for k, v in values.items() if k in then and v == then[k] != today.get(k, v)}


def defaults_of_run(run_dir: Path) -> dict[str, Any]:
    released = todays_defaults() | _RELEASED_DEFAULTS | _BEFORE_ADDED
    return _BEFORE_ADDED | (read_record(run_dir).defaults or released)


def todays_defaults() -> dict[str, Any]:
    given = ((key, value) for key, value in defaults().items() if value is not PydanticUndefined)
    return {key: to_jsonable_python(value) for key, value in given}


def is_operational(key: str) -> bool:
    return key in marked(Resume.OPERATIONAL)


def _is_given(key: str, config: Config) -> bool:
    section, name = key.split(".")
    return name in getattr(config, section).model_fields_set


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
