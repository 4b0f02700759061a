"""From a composed config with `env` to the command that runs it."""

import difflib
import pkgutil
from argparse import Namespace
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from agentic_rl.config.load import EmbodiedJobError, describe_errors
from agentic_rl.config.paths import existing, model_source, origin_key, without_origins
from agentic_rl.config.permissions import check_strictly, writable_by_anyone
from agentic_rl.errors import UserError
from agentic_rl.runtime.gc_freeze import heavy_imports
from agentic_rl.runtime.load_object import split_agent_path
from agentic_rl.runtime.log import logger

with heavy_imports():
    from agentic_rl.embodied.config import EmbodiedConfig, marks_by_key

_FLAGS_OF_LANGUAGE_MODELS = (
    *("model", "library", "data", "compare"),
    *("nodes", "devices_per_node", "device_gib", "host_gib"),
)


def run_command(command: str, job: EmbodiedJobError, flags: Namespace) -> EmbodiedConfig:
    if given := [name for name in _FLAGS_OF_LANGUAGE_MODELS if getattr(flags, name, None)]:
        raise UserError(f"--{given[0].replace('_', '-')} is not for a job with env")
    config = load_embodied(job, flags.overrides)
    if not find_spec("gymnasium"):
        raise UserError("a job with env needs Gymnasium; run: pip install 'agentic_rl[embodied]'")
    with heavy_imports():
        run = pkgutil.resolve_name(f"{__package__}.{command}:{command}")
    run(config, flags)
    return config


def load_embodied(job: EmbodiedJobError, overrides: Sequence[str]) -> EmbodiedConfig:
    given = {name: keys for name, keys in job.tree.items() if keys is not None}
    tree: dict[str, Any] = {name: {} for name in EmbodiedConfig.model_fields} | given
    if isinstance(run := tree["run"], dict):
        if not job.found and "dir" not in run:
            raise UserError(f"{job.file}: run.dir is needed, as no file gives the run a name")
        if isinstance(folder := run.get("dir", f"runs/{job.file.stem}"), str | int):
            origin = Path(run.get(origin_key("dir"), "."))
            run["dir"] = (origin / Path(str(folder)).expanduser()).resolve()
    files = [job.found] if job.found else []
    for section in ("env", "policy", "demonstrations"):
        files += _resolve_code(section, tree[section], overrides)
    _resolve_model(tree["policy"], job.found, overrides)
    try:
        config = EmbodiedConfig.model_validate(without_origins(tree))
    except ValidationError as error:
        raise UserError(f"{job.file}: {_describe(error.errors())}") from None
    for file in files if config.security.strict_paths else ():
        check_strictly(file)
    unused = (
        f"algorithm.{key} has no effect on {config.algorithm.name}"
        for key in config.algorithm.unused()
    )
    for message in (*writable_by_anyone(files), *unused):
        logger.warning(message)
    return config


def _resolve_code(section: str, keys: Any, overrides: Sequence[str]) -> list[Path]:
    """Makes the section's `path` absolute if it names a file, and returns that."""
    if not isinstance(keys, dict) or not isinstance(keys.get("path"), str):
        return []
    source, name = split_agent_path(keys["path"])
    if not (source.endswith(".py") and name):
        return []
    is_overridden = _is_set(f"{section}.path", overrides)
    try:
        file = existing(source, Path("." if is_overridden else keys.get(origin_key("path"), ".")))
    except UserError as error:
        raise UserError(f"{section}.path: {error}") from None
    keys["path"] = f"{file}:{name}"
    return [Path(file)]


def _resolve_model(keys: Any, file: Path | None, overrides: Sequence[str]) -> None:
    if isinstance(keys, dict) and isinstance(keys.get("model"), str):
        folder = file.parent if file and not _is_set("policy.model", overrides) else Path()
        try:
            keys["model"] = model_source(keys["model"], folder)
        except UserError as error:
            raise UserError(f"policy.model: {error}") from None


def _is_set(key: str, overrides: Sequence[str]) -> bool:
    """If so, its path is relative to the working directory."""
    return any(word.lstrip("+").startswith(f"{key}=") for word in overrides)


def _describe(errors: list[ErrorDetails]) -> str:
    """A language model's keys must not be suggested."""
    for error in errors:
        key = ".".join(map(str, error["loc"]))
        if error["type"] == "model_type":
            return f"{key} should hold keys, not {error['input']!r}"
        if error["type"] == "extra_forbidden":
            known = [*marks_by_key(), *EmbodiedConfig.model_fields]
            same = [own for own in known if own.endswith(f".{error['loc'][-1]}")]
            close = same or difflib.get_close_matches(key, known, n=1)
            hint = f"; did you mean {' or '.join(close)}?" if close else ""
            return f"a job with env has no key {key}{hint}"
    return describe_errors(errors)
