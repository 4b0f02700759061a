"""Loading a config, with one clear message for whatever is wrong with it."""

import difflib
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from agentic_rl.agents.roles_config import RoleModel
from agentic_rl.compat.agentsdk.config import is_agentsdk, translate, with_absolute_path
from agentic_rl.compat.verl import config as verl
from agentic_rl.compat.verl.reading import hint, is_verl
from agentic_rl.config.compose import compose
from agentic_rl.config.paths import (
    MAY_BE_UNNEEDED,
    each_path,
    existing,
    is_origin,
    origin_key,
    resolve_paths,
    task_source,
    tasks_path,
    without_origins,
)
from agentic_rl.config.permissions import SecurityConfig, check_strictly, writable_by_anyone
from agentic_rl.config.profiles import folder_name
from agentic_rl.config.schema import Config, defaults
from agentic_rl.data.config import TrainSets, set_specs
from agentic_rl.data.tasks import read_tasks
from agentic_rl.errors import UserError
from agentic_rl.hubs.config import implied_by
from agentic_rl.runtime.load_object import split_agent_path

VERSIONS_KEY = "versions"  # a run's saved config has it, and can still be run
_OF_LANGUAGE_MODELS = {"model", "model_name", "tokenizer_name_or_path", "actor_rollout_ref"}


@dataclass(frozen=True)
class ConfigText:
    """A config that is in no file. Its paths are relative to the working directory."""

    content: str


@dataclass(frozen=True)
class Job:
    config: Config
    warnings: list[str]
    translated_keys: frozenset[str]  # set by an AgentSDK file, and not by the user in our terms


class EmbodiedJobError(UserError):
    """The config is of another schema. A command that can run such a job catches this."""

    def __init__(self, tree: dict[str, Any], file: Path, found: Path | None) -> None:
        super().__init__(f"{file} has env, so it is for training, `check` and `eval` only")
        self.tree, self.file, self.found = tree, file, found


def load_job(
    source: Path | ConfigText,
    overrides: Sequence[str],
    *,
    usual: Mapping[str, Any] | None = None,
    fixed: Mapping[str, Any] | None = None,
) -> Job:
    """A command's `usual` values replace the schema's defaults, and its `fixed` ones any value.

    An empty path among them stands for one that the command does not need.
    """
    if isinstance(source, ConfigText):
        file, found, content = Path("config"), Path.cwd() / "config", source.content
    else:
        file, found, content = source, Path(existing(str(source), Path.cwd())), None
    tree = compose(found, list(map(with_absolute_path, overrides)), content)
    is_saved = bool(tree.pop(VERSIONS_KEY, None))
    if tree.keys() & {"env", "policy"} and not tree.keys() & _OF_LANGUAGE_MODELS:
        raise EmbodiedJobError(tree, file, None if content else found)
    for name in Config.model_fields:
        if tree.get(name) is None:
            tree[name] = {}
    translated, warnings = _translate_in_place(tree, found, file)
    _fill_in(tree, {**_implied(tree), **(usual or {}), **implied_by(tree["hub"])}, fixed or {})
    config = _validated(tree, file, is_on_disk=not content)
    if config.model.profile and not is_saved:  # a run's saved config is in that folder already
        config = config.with_values({"run.dir": config.run.dir / folder_name(config.model.profile)})
    agent_source, _ = split_agent_path(config.agent.path)
    warnings += writable_by_anyone([found, Path(agent_source)] if agent_source else [found])
    return Job(config, warnings, frozenset(translated))


def _implied(tree: dict[str, Any]) -> dict[str, Any]:
    """A method that is named says for itself whether it needs an agent."""
    is_named = isinstance(keys := tree["algorithm"], dict) and "name" in keys
    return {"agent.path": ""} if is_named else {}


def _fill_in(tree: dict[str, Any], usual: Mapping[str, Any], fixed: Mapping[str, Any]) -> None:
    for key in (*MAY_BE_UNNEEDED, *usual, *fixed):
        section, name = key.split(".")
        if isinstance(keys := tree[section], dict):
            if keys.get(name) == "" or key in fixed:
                keys.pop(name, None)
            if key in usual or key in fixed:
                keys.setdefault(name, {**usual, **fixed}[key])


def _translate_in_place(
    tree: dict[str, Any], found: Path, file: Path
) -> tuple[list[str], list[str]]:
    """Returns the keys that an AgentSDK file set, and the warnings of any translation."""
    if is_agentsdk(tree):
        return _add_translation(tree, translate, _take_foreign(tree), found, found.parent)
    if not is_verl(tree):
        return [], []
    theirs = _take_foreign(tree, verl.SHARED_SECTIONS)
    translation = partial(verl.translate, our_names=list(defaults()))
    # verl takes its paths from the working directory, even those in a file.
    return [], _add_translation(tree, translation, theirs, file, Path.cwd())[1]


def _take_foreign(tree: dict[str, Any], shared: Sequence[str] = ()) -> dict[str, Any]:
    """Removes the sections that are not ours, and such keys from the `shared` sections."""
    theirs = {name: tree.pop(name) for name in list(tree) if name not in Config.model_fields}
    for section in shared:
        if isinstance(keys := tree.get(section), dict):
            names = [n for n in keys if not _is_ours(section, n, keys[n])]
            theirs[section] = {name: keys.pop(name) for name in names}
    return without_origins(theirs)


def _is_ours(section: str, name: object, value: Any) -> bool:
    key = f"{section}.{name}"
    is_homonym = key in verl.SECTIONS_NAMED_AS_OUR_KEYS and isinstance(value, dict)
    return is_origin(name) or (key in defaults() and not is_homonym)


def _add_translation(
    tree: dict[str, Any],
    translation: Callable[..., tuple[dict[str, Any], list[str]]],
    theirs: dict[str, Any],
    file: Path,
    folder: Path,
) -> tuple[list[str], list[str]]:
    """Our own keys, from the file or the command line, stay as they are."""
    try:
        keys, warnings = translation(theirs, _own_keys(tree), partial(_train_rows, tree, folder))
    except UserError as error:
        raise UserError(f"{file}: {error}") from None
    added = []
    for key, value in keys.items():
        section, name = key.split(".")
        if isinstance(tree[section], dict) and name not in tree[section]:
            tree[section] |= {name: value, origin_key(name): str(folder)}
            added.append(key)
    return added, [f"{file}: {warning}" for warning in warnings]


def _train_rows(tree: dict[str, Any], folder: Path, value: Any) -> int:
    folder = Path(_own_keys(tree).get(f"data.{origin_key('train')}", folder))
    try:
        sets = TypeAdapter(TrainSets).validate_python(each_path(value, folder, tasks_path))
    except ValidationError as error:
        raise UserError(_describe_key("data.train", error.errors())) from None
    return sum(len(read_tasks(task_source(spec.source))) for spec in set_specs(sets))


def _own_keys(tree: dict[str, Any]) -> dict[str, Any]:
    sections = ((name, keys) for name, keys in tree.items() if isinstance(keys, dict))
    return {f"{name}.{key}": value for name, keys in sections for key, value in keys.items()}


def _validated(sections: dict[str, Any], file: Path, *, is_on_disk: bool) -> Config:
    if isinstance(sections["run"], dict):
        if not is_on_disk and "dir" not in sections["run"]:
            raise UserError(f"{file}: run.dir is needed, as there is no file to name the run after")
        sections["run"].setdefault("dir", f"runs/{file.stem}")
    try:
        strict = _Security.model_validate(sections).security.strict_paths
        if strict and is_on_disk:
            check_strictly(file.absolute())
        resolve_paths(sections, strict=strict)
        return Config.model_validate(sections)
    except ValidationError as error:
        raise UserError(f"{file}: {describe_errors(error.errors())}") from None


class _Security(BaseModel):
    """Needed before the rest, to judge its paths."""

    security: SecurityConfig


def describe_errors(errors: list[ErrorDetails]) -> str:
    # A key that admits several types has one error for each of them.
    by_key = defaultdict(list)
    for error in errors:
        by_key[_key_of(error)].append(error)
    lines = [_describe_key(key, found) for key, found in by_key.items()]
    return lines[0] if len(lines) == 1 else "\n  ".join([f"{len(lines)} problems:", *lines])


def _key_of(error: ErrorDetails) -> str:
    place = error["loc"]
    if place[:1] == ("roles",):
        return ".".join(str(part) for part in place[:4] if part != "[key]")
    depth = 2 if place[:2] != ("curriculum", "stages") else 5 if "algorithm" in place else 4
    return ".".join(map(str, place[:depth]))


def _describe_key(key: str, errors: list[ErrorDetails]) -> str:
    kind, value = errors[0]["type"], errors[0]["input"]
    if kind == "extra_forbidden":
        return f"unknown key {key}{hint(key, value) or _suggest_key(key)}"
    if kind == "missing" and len(errors[0]["loc"]) == key.count(".") + 1:
        return f"{key} is required"
    if kind == "model_type":
        usual = "path" if key.startswith("roles.") else "steps or name"
        example = next((k for k in defaults() if k.startswith(f"{key}.")), usual)
        return f"{key} should hold keys, such as {example}, not {value!r}"
    wanted = ", or ".join(_without_preamble(error["msg"]) for error in errors)
    return f"{key} {wanted}, not {value!r}{_suggest_value(value, errors)}" if key else wanted


def _without_preamble(message: str) -> str:
    return message.removeprefix("Value error, ").removeprefix("Input ").split(", unable to")[0]


def _suggest_key(key: str) -> str:
    known = list(defaults())
    section, _, name = key.rpartition(".")
    if section.startswith("roles.models."):
        return f"; its keys are {', '.join(RoleModel.model_fields)}"
    if section == "roles" and not _did_you_mean(key, known, cutoff=0.8):
        return f"; a model for that role goes in roles.models.{name}"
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
