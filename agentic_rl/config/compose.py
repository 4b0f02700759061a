"""From a YAML file, its `defaults:` and the command line's overrides to plain nested dicts."""

import io
import re
from pathlib import Path
from typing import Any

import yaml
from hydra import compose as hydra_compose
from hydra import initialize
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from hydra.errors import HydraException, MissingConfigException
from hydra.plugins.config_source import ConfigResult
from omegaconf import DictConfig, ListConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from agentic_rl.config.limits import bounded_repeats, check_depth, check_shape, check_size, too_deep
from agentic_rl.config.paths import NESTED_KEYS, PATH_KEYS, model_source, origin_key, tasks_path
from agentic_rl.config.schema import marked
from agentic_rl.core.section import Names
from agentic_rl.errors import UserError
from agentic_rl.runtime.encoding import find_encoding
from agentic_rl.runtime.redaction import declare_secrets

_ROOT = "agentic_rl_root"
_PATH_NAMES = {key.partition(".")[2] for key in PATH_KEYS | NESTED_KEYS}
_OTHER_BASE = re.compile(r"0+[1-7][0-7]+|.*:.*")
_VALUE_OVERRIDE = re.compile(r"\+{0,2}(\w+(?:\.\w+)*)=(.*)", re.DOTALL)


def compose(file: Path, overrides: list[str], content: str | None = None) -> dict[str, Any]:
    """Beside each path stands its `origin_key`: the folder that the path is relative to.

    With `content`, the file is not read.
    """
    choices = [text for text in overrides if not _key_and_value(text, file.parent)]
    values = [pair for text in overrides if (pair := _key_and_value(text, file.parent))]
    try:
        with bounded_repeats(file, _Source.scheme()):
            tree = _with_defaults(file, content, choices)
            for key, value in values:
                _override(tree, key, value)
            return _resolved(tree, file)
    except MissingConfigException as error:
        raise UserError(f"{file}: defaults: cannot find {error.missing_cfg_file}") from error
    except OmegaConfBaseException as error:
        if str(error).startswith("RecursionError"):  # OmegaConf keeps only its name
            raise too_deep(f"{file}: {error.full_key}") from None
        raise UserError(f"{file}: {error.full_key}: {str(error).splitlines()[0]}") from error
    except RecursionError:
        raise UserError(f"{file}: defaults: a file includes itself") from None
    except HydraException as error:
        raise UserError(f"{file}: {error}") from error


def _resolved(tree: DictConfig, file: Path) -> dict[str, Any]:
    declare_secrets(OmegaConf.to_container(tree))
    try:
        result: Any = OmegaConf.to_container(tree, resolve=True, throw_on_missing=True)
    except RecursionError:
        raise too_deep(file) from None
    check_depth(result, file)
    return dict(result)


def _key_and_value(override: str, folder: Path) -> tuple[str, str] | None:
    """None for what is Hydra's to apply, such as the choice of a file from a group's folder."""
    match = _VALUE_OVERRIDE.fullmatch(override)
    return (match[1], match[2]) if match and not (folder / match[1]).is_dir() else None


def _with_defaults(file: Path, content: str | None, choices: list[str]) -> DictConfig:
    Plugins.instance().register(_Source)
    searchpath = [f"{_Source.scheme()}://{file.parent}".replace("${", "\\${")]
    # The user's file is an entry of this root, so that it too is read by our source.
    root = {"defaults": [_Source.MAIN, "_self_"], "hydra": {"searchpath": searchpath}}
    ConfigStore.instance().store(_ROOT, root)
    _Source.main_file, _Source.main_content = file, content
    with initialize(version_base=None):
        tree = hydra_compose(_ROOT, choices)
    OmegaConf.set_struct(tree, False)  # pydantic judges the keys, with better messages
    return tree


def _override(tree: DictConfig, key: str, text: str) -> None:
    """Any key can be set without Hydra's `+`, and a path needs none of its quoting."""
    if key in PATH_KEYS:
        OmegaConf.update(tree, key, _path_or_sets(key, text), merge=False)
        section, name = key.split(".")
        tree[section][origin_key(name)] = str(Path.cwd())
        return
    if key.startswith("distillation.teachers."):  # the others stay relative to their file
        OmegaConf.update(tree, key, model_source(text.strip("'\""), Path.cwd()))
        return
    if of_role := re.fullmatch(r"(roles\.models\.[\w-]+)\.(path|chat_template)", key):
        OmegaConf.update(tree, key, _path_or_sets(key, text))
        OmegaConf.update(tree, f"{of_role[1]}.{origin_key(of_role[2])}", str(Path.cwd()))
        return
    if key.startswith(("data.eval.", "data.train.")) and not key.endswith(".weight"):
        OmegaConf.update(tree, key, tasks_path(text.strip("'\""), Path.cwd()))
        return
    _merge(tree, key, text)
    if key in NESTED_KEYS:
        section, name = key.split(".")
        tree[section][origin_key(name)] = str(Path.cwd())


def _path_or_sets(key: str, text: str) -> Any:
    if key in marked(Names.TASKS) and text[:1] + text[-1:] in ("[]", "{}"):
        _merge(parsed := OmegaConf.create(), key, text)
        return OmegaConf.select(parsed, key)
    return None if text in ("", "null") else text.strip("'\"")


def _merge(tree: DictConfig, key: str, text: str) -> None:
    try:
        check_shape(text, key)
        tree.merge_with_dotlist([f"{key}={text}"])
    except yaml.YAMLError as error:
        raise UserError(f"{key}={text}: the value is not valid YAML") from error


class _Source(FileConfigSource):
    """Hydra's file source, noting which folder each path was written in."""

    MAIN = "agentic_rl_main"  # stands for the user's file, which Hydra would need to end in .yaml
    main_file: Path
    main_content: str | None

    @staticmethod
    def scheme() -> str:
        return "agentic-rl"

    def is_config(self, config_path: str) -> bool:
        return bool(self._given(config_path)) or self._file(config_path).is_file()

    def load_config(self, config_path: str) -> ConfigResult:
        file = self._file(config_path)
        text = self._given(config_path) or _read_text(file)
        tree = _parse(text, file)
        _note_origins(tree, file.parent)
        header = self._get_header_dict(text)
        return ConfigResult(self.provider, f"{self.scheme()}://{self.path}", tree, header)

    def _given(self, config_path: str) -> str | None:
        return self.main_content if config_path == self.MAIN else None

    def _file(self, config_path: str) -> Path:
        if config_path == self.MAIN:
            return self.main_file
        return Path(self.path, self._normalize_file_name(config_path))


def _read_text(file: Path) -> str:
    try:
        check_size(file)
        return file.read_text(find_encoding(file, "save it as UTF-8"))
    except OSError as error:
        raise UserError(f"{file} cannot be read: {error.strerror}") from error


def _parse(text: str, file: Path) -> DictConfig:
    try:
        check_shape(text, file)
        if not isinstance(root := yaml.compose(text, yaml.SafeLoader), yaml.MappingNode):
            raise UserError(f"{file} must hold keys, such as model:, data: and agent:")
        tree = OmegaConf.load(io.StringIO(text))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else "?"
        raise UserError(f"{file}, line {line}: invalid YAML: {error.problem}") from error
    except yaml.YAMLError as error:
        raise UserError(f"{file}: invalid YAML: {error}") from error
    except RecursionError:
        raise too_deep(file) from None
    assert isinstance(tree, DictConfig)
    _refuse_misreadings(root, file)
    if not isinstance(tree.get("defaults", []), list | ListConfig):
        raise UserError(f"{file}: defaults should be a list, such as [base, _self_]")
    return tree


def _refuse_misreadings(mapping: yaml.MappingNode, file: Path) -> None:
    """YAML takes 010 for 8, 1:30 for 90, and the folder 2026_01 for 202601."""
    for key, node in mapping.value:
        if isinstance(node, yaml.MappingNode):
            _refuse_misreadings(node, file)
        elif node.tag.endswith(":int"):
            number, is_path = yaml.safe_load(node.value), key.value in _PATH_NAMES
            if str(number) != node.value and (is_path or _OTHER_BASE.fullmatch(node.value)):
                raise UserError(
                    f"{file}, line {node.start_mark.line + 1}: YAML reads {node.value} as "
                    f"{number}; write a plain number, or put text in quotes"
                )


def _note_origins(tree: DictConfig, folder: Path, *, all_are_paths: bool = False) -> None:
    """By name alone: a file does not know in which section Hydra will put its keys."""
    for name, value in tree.items_ex(resolve=False):
        if isinstance(value, DictConfig):
            _note_origins(value, folder, all_are_paths=name in ("teachers", "eval"))
        elif all_are_paths or name in _PATH_NAMES:
            tree[origin_key(str(name))] = str(folder)
