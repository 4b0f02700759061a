"""The config's paths: making them absolute, and telling them from hub and module names."""

import difflib
import glob
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from agentic_rl.compat.mindspeed.tokenized import column_files
from agentic_rl.config.permissions import check_strictly
from agentic_rl.config.schema import marked
from agentic_rl.core.section import Names
from agentic_rl.data.shards import is_glob, shard_files
from agentic_rl.data.tasks import HubDataset
from agentic_rl.errors import UserError
from agentic_rl.hubs.config import HELD_OUT, TRAIN
from agentic_rl.runtime.hub import Hub
from agentic_rl.runtime.load_object import is_in_a_file, split_agent_path

_HUB_NAME = r"[\w][\w.-]*/[\w][\w.-]*"
_HUB_DATASET = re.compile(rf"({_HUB_NAME})(?::([^:]+))?:([\w-]+)")
CHECKPOINT_PATH = re.compile(r"/checkpoints/step_\d+$")
START_FOLDER = "start_model"  # in a run's directory
ORIGIN_FILE = ".origin.json"  # in that, if it was made from another run's checkpoint
MAY_BE_UNNEEDED = ("data.train", "agent.path")
_ORIGIN = "__folder_of_"
Resolver = Callable[[str, Path], str]  # of a path as written, and the folder it is relative to


def origin_key(name: str) -> str:
    """Returns the key that notes, beside `name`, the folder of the file that gave its value."""
    return _ORIGIN + name


def is_origin(name: object) -> bool:
    return str(name).startswith(_ORIGIN)


def without_origins(tree: Any) -> Any:
    if not isinstance(tree, dict):
        return tree
    return {name: without_origins(value) for name, value in tree.items() if not is_origin(name)}


def resolve_paths(sections: dict[str, Any], *, strict: bool = False) -> None:
    """Make each path absolute, check that it exists, and remove the notes of origin."""
    for key, resolve in PATH_KEYS.items():
        section_name, name = key.split(".")
        section = sections[section_name]
        if _is_a_path(key, sections):
            folder = Path(section.get(origin_key(name), "."))
            if _is_taken_over(key, sections) and not (folder / str(section[name])).exists():
                section[name] = _absolute(str(section[name]), folder)
                continue
            try:
                one = partial(_resolved, key, resolve, strict)
                section[name] = each_path(section[name], folder, one)
            except UserError as error:
                raise UserError(f"{key}: {error}") from None
    _resolve_nested(sections)
    for file in _role_files(sections["roles"]) if strict else ():
        check_strictly(file, with_contents=True)
    _drop_origins(sections)


def _role_files(roles: Any) -> list[Path]:
    models = roles.get("models") if isinstance(roles, dict) else None
    listed = [m for m in models.values() if isinstance(m, dict)] if isinstance(models, dict) else []
    paths = (Path(str(keys.get(key))) for keys in listed for key in ("path", "chat_template"))
    return [path for path in paths if path.is_absolute() and path.exists()]


def _is_taken_over(key: str, sections: dict[str, Any]) -> bool:
    """Whether the key names another run's model, of which this run has its own copy by now."""
    copy = {"model.path": f"{START_FOLDER}/{ORIGIN_FILE}", "run.start_from": "checkpoints"}.get(key)
    if not copy or not isinstance(run := sections["run"], dict):
        return False
    return Path(
        run.get(origin_key("dir"), "."), Path(str(run.get("dir"))).expanduser(), copy
    ).exists()


def _resolved(key: str, resolve: Resolver, strict: bool, written: str, folder: Path) -> str:
    resolved = resolve(written, folder)
    for path in _local_paths(key, written, folder) if strict else ():
        check_strictly(path, with_contents=key != "run.dir")
    return resolved


def each_path(value: Any, folder: Path, resolve: Resolver) -> Any:
    """Resolves a path, or those of several data sets. What is neither is left to the schema."""
    if isinstance(value, list):
        return [each_path(entry, folder, resolve) for entry in value]
    if isinstance(value, dict):
        return {
            name: entry
            if name == "weight" and "path" in value
            else each_path(entry, Path(value.get(origin_key(str(name)), folder)), resolve)
            for name, entry in value.items()
            if not is_origin(name)
        }
    return resolve(str(value), folder) if type(value) in (str, int) else value


def _resolve_nested(sections: dict[str, Any]) -> None:
    for key, resolve in NESTED_KEYS.items():
        section_name, name = key.split(".")
        if isinstance(section := sections[section_name], dict) and name in section:
            try:
                section[name] = resolve(section[name], Path(section.get(origin_key(name), ".")))
            except UserError as error:
                raise UserError(f"{key}: {error}") from None


def _is_a_path(key: str, sections: dict[str, Any]) -> bool:
    values = {n: keys if isinstance(keys, dict) else {} for n, keys in sections.items()}
    section, name = key.split(".")
    if key == "model.path" and values["rollout"].get("backend") == "remote":
        return False  # it is the API's name for a model
    value = values[section].get(name)
    kinds = (str, int, list, dict) if key in marked(Names.TASKS) else (str, int)
    return type(value) in kinds and not (value == "" and key in MAY_BE_UNNEEDED)


def task_source(value: str, hub: Hub = "huggingface") -> Path | HubDataset:
    parts = _HUB_DATASET.fullmatch(value)
    return HubDataset(parts[1], parts[2], parts[3], hub) if parts else Path(value)


def _local_paths(key: str, written: str, folder: Path) -> list[Path]:
    """Returns the files that a value names, with their links unresolved.

    A hub or module name has none.
    """
    name = split_agent_path(written)[0] if key == "agent.path" else written
    path = folder.absolute() / Path(name).expanduser()
    if is_glob(path):
        return shard_files(path)
    return column_files(path) or ([path] if path.exists() else [])


def _drop_origins(tree: Any) -> None:
    if isinstance(tree, dict):
        for name in [name for name in tree if is_origin(name)]:
            del tree[name]
    for value in (
        tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list) else ()
    ):
        _drop_origins(value)


def _absolute(value: str, folder: Path) -> str:
    if variable := re.match(r"\$(\w+)", value):
        raise UserError(f"for the variable {variable[0]}, write ${{oc.env:{variable[1]}}}")
    return str((folder / Path(value).expanduser()).resolve())


def _program(value: str, folder: Path) -> str:
    """A virtual environment's interpreter is a link, whose target has none of its packages."""
    return str(Path(_absolute(str(Path(value).parent), folder), Path(value).name))


def existing(value: str, folder: Path, hint: str = "") -> str:
    path = Path(_absolute(value, folder))
    if not path.exists():
        neighbours = [entry.name for entry in path.parent.glob("*")]
        if close := difflib.get_close_matches(path.name, neighbours, n=1):
            hint = f"; did you mean {path.with_name(close[0])}?"
        raise UserError(f"{path} does not exist{hint}")
    return str(path)


def model_source(value: str, folder: Path) -> str:
    # "models/qwen" is a mistyped folder, not a hub name, if there is a folder "models".
    if re.fullmatch(_HUB_NAME, value) and not (folder / value).parent.exists():
        return value
    # For a checkpoint that is gone, a later error lists the steps that its run has kept.
    path = _absolute(value, folder)
    return path if CHECKPOINT_PATH.search(path) else existing(value, folder)


def tasks_path(value: str, folder: Path) -> str:
    if _HUB_DATASET.fullmatch(value) or value in (TRAIN, HELD_OUT):
        return value
    path = Path(_absolute(value, folder))
    if column_files(path) or (glob.has_magic(value) and shard_files(path)):
        return str(path)
    hint = "" if Path(value).suffix else "; a hub data set is written owner/name[:subset]:split"
    return existing(value, folder, hint)


def _agent(value: str, folder: Path) -> str:
    if not is_in_a_file(value):
        return value
    source, name = split_agent_path(value)
    file = existing(source, folder, "" if name else "; write file.py:name or module:name")
    return f"{file}:{name}" if name else file


def _code(value: Any, folder: Path) -> Any:
    """One of our own names stays as it is."""
    if isinstance(value, list):
        return [_code(each, folder) for each in value]
    return _agent(value, folder) if isinstance(value, str) and ".py:" in value else value


def _teachers(paths: Any, folder: Path) -> Any:
    if not isinstance(paths, dict):
        return paths
    names = (str(name) for name in paths if not is_origin(name))
    return {
        n: model_source(str(paths.get(n)), Path(paths.get(origin_key(n), folder))) for n in names
    }


def _role_models(models: Any, folder: Path) -> Any:
    for name, keys in models.items() if isinstance(models, dict) else ():
        if not isinstance(keys, dict) or keys.get("base_url"):  # an API's model is no path
            continue
        for key, resolve in (("path", model_source), ("chat_template", existing)):
            if type(keys.get(key)) in (str, int):
                try:
                    keys[key] = resolve(str(keys[key]), Path(keys.get(origin_key(key), folder)))
                except UserError as error:
                    raise UserError(f"{name}.{key}: {error}") from None
    return models


def _stages(stages: Any, folder: Path) -> Any:
    for stage in stages if isinstance(stages, list) else ():
        if isinstance(stage, dict) and "data" in stage:
            stage["data"] = each_path(stage["data"], folder, tasks_path)
        if isinstance(stage, dict) and isinstance(keys := stage.get("algorithm"), dict):
            code = (name for name in keys if f"algorithm.{name}" in marked(Names.CODE))
            keys |= {name: _code(keys[name], folder) for name in code}
    return stages


def _keys_by_kind(resolvers: dict[Names, Callable[[Any, Path], Any]]) -> dict[str, Any]:
    return {key: resolve for kind, resolve in resolvers.items() for key in marked(kind)}


PATH_KEYS = _keys_by_kind(
    {
        Names.MODEL: model_source,
        Names.FILE: existing,
        Names.TASKS: tasks_path,
        Names.AGENT: _agent,
        Names.OUTPUT: _absolute,
        Names.PROGRAM: _program,
    }
)
# Keys whose values may hold paths among other things.
NESTED_KEYS = _keys_by_kind(
    {
        Names.CODE: _code,
        Names.MODELS: _teachers,
        Names.STAGES: _stages,
        Names.ROLE_MODELS: _role_models,
    }
)
