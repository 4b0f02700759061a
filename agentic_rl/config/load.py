"""Loading a config, with one clear message for whatever is wrong with it."""

import difflib
from collections import defaultdict
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from agentic_rl.config.compose import compose
from agentic_rl.config.paths import existing, resolve_paths
from agentic_rl.config.schema import Config, defaults
from agentic_rl.core.errors import UserError

VERSIONS_KEY = "versions"  # a run's saved config has it, and can still be run


def load_config(file: Path, overrides: list[str]) -> Config:
    sections = compose(Path(existing(str(file), Path.cwd())), overrides)
    sections.pop(VERSIONS_KEY, None)
    for name in Config.model_fields:
        if sections.get(name) is None:
            sections[name] = {}
    if isinstance(sections["run"], dict):
        sections["run"].setdefault("dir", f"runs/{file.stem}")
    resolve_paths(sections)
    try:
        return Config.model_validate(sections)
    except ValidationError as error:
        raise UserError(f"{file}: {_describe(error.errors())}") from None


def _describe(errors: list[ErrorDetails]) -> str:
    # A key that admits several types has one error for each of them.
    by_key = defaultdict(list)
    for error in errors:
        by_key[".".join(map(str, error["loc"][:2]))].append(error)
    lines = [_describe_key(key, found) for key, found in by_key.items()]
    return lines[0] if len(lines) == 1 else "\n  ".join([f"{len(lines)} problems:", *lines])


def _describe_key(key: str, errors: list[ErrorDetails]) -> str:
    kind, value = errors[0]["type"], errors[0]["input"]
    if kind == "extra_forbidden":
        return f"unknown key {key}{_suggest_key(key)}"
    if kind == "missing" and len(errors[0]["loc"]) == 2:
        return f"{key} is required"
    if kind == "model_type":
        example = next(known for known in defaults() if known.startswith(f"{key}."))
        return f"{key} should hold keys, such as {example}, not {value!r}"
    wanted = ", or ".join(_without_preamble(error["msg"]) for error in errors)
    return f"{key} {wanted}, not {value!r}{_suggest_value(value, errors)}" if key else wanted


def _without_preamble(message: str) -> str:
    return message.removeprefix("Value error, ").removeprefix("Input ").split(", unable to")[0]


def _suggest_key(key: str) -> str:
    known = list(defaults())
    section, _, name = key.rpartition(".")
    name = _USUAL_NAMES.get(name, name)
    if same_name := [other for other in known if other.endswith(f".{name}")]:
        return f"; did you mean {' or '.join(same_name)}?"
    if not section:
        return _did_you_mean(key, list(Config.model_fields))
    close = difflib.get_close_matches(name, [other.partition(".")[2] for other in known])
    candidates = [other for other in known if other.partition(".")[2] in close]
    return _did_you_mean(key, candidates, cutoff=0)


def _suggest_value(value: Any, errors: list[ErrorDetails]) -> str:
    expected = " ".join(str(error.get("ctx", {}).get("expected", "")) for error in errors)
    return _did_you_mean(str(value).lower(), expected.split("'")[1::2])


def _did_you_mean(word: str, options: list[str], cutoff: float = 0.6) -> str:
    close = difflib.get_close_matches(word, options, n=1, cutoff=cutoff)
    return f"; did you mean {close[0]}?" if close else ""


# What other frameworks call our keys, where the spelling gives no clue.
_USUAL_NAMES = {
    "learning_rate": "lr",
    "batch_size": "tasks_per_step",
    "n": "group_size",
    "num_generations": "group_size",
    "output_dir": "dir",
}
