"""Named API models, and their keys."""

import difflib
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from dotenv.parser import parse_stream

from agentic_rl.errors import UserError
from agentic_rl.runtime.encoding import find_encoding
from agentic_rl.runtime.log import logger
from agentic_rl.services.providers import PROVIDERS, Provider

_PROVIDERS = {provider.name: provider for provider in PROVIDERS}


def profile_values(name: str, overrides: Iterable[str] = ()) -> dict[str, Any]:
    """The config's keys for `PROFILE` or `PROFILE:MODEL`."""
    profile, _, model = name.partition(":")
    provider = _PROVIDERS.get(profile.lower(), Provider(profile))
    prefix = provider.prefix
    if not (url := provider.url):
        close = difflib.get_close_matches(profile.lower(), _PROVIDERS, n=1, cutoff=0.5)
        hint = f"did you mean {close[0]}, or {close[0]}:{name}? " if close else ""
        raise UserError(
            f"--model: there is no profile {profile}; {hint}Choose from {', '.join(_PROVIDERS)}, "
            f"or make one with {prefix}_BASE_URL, {prefix}_MODEL and {prefix}_API_KEY"
        )
    if not (model := model or os.environ.get(f"{prefix}_MODEL") or provider.model or ""):
        raise UserError(f"--model: write {profile}:MODEL, or set {prefix}_MODEL")
    values = {
        "rollout.backend": "remote",
        "model.path": model,
        "model.base_url": url,
        "model.api_key_env": provider.key_variable,
        "model.profile": name,
    }
    if both := values.keys() & {word.partition("=")[0].lstrip("+") for word in overrides}:
        raise UserError(
            f"--model sets {min(both)}; write {profile}:MODEL, or set {prefix}_BASE_URL"
        )
    return values


def folder_name(model: str) -> str:
    return re.sub(r"[^\w.-]+", "_", model).strip("._") or "model"


def load_dotenv(folders: Iterable[Path]) -> None:
    """A variable that is already set stays. No message shows a line, as it may hold a key."""
    for file in dict.fromkeys(folder.resolve() / ".env" for folder in folders):
        if file.is_file():
            for name, value in _variables(file).items():
                os.environ.setdefault(name, value)


def _variables(file: Path) -> dict[str, str]:
    try:
        with file.open(encoding=find_encoding(file, "save it as UTF-8")) as stream:
            bindings = list(parse_stream(stream))
    except OSError as error:
        raise UserError(f"cannot read {file}: {error.strerror}") from error
    for binding in bindings:
        if binding.error:
            logger.warning(
                f"{file}, line {binding.original.line}: not NAME=value, so it is left out"
            )
    return {b.key: b.value for b in bindings if b.key and b.value}
