"""How large a config may be. Beyond this, composing it could take hours or all the memory.

Aliases, `defaults` and `${...}` references can each repeat a part that itself repeats another.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import yaml
from hydra._internal.config_repository import CachingConfigRepository
from omegaconf import Container, OmegaConf
from omegaconf.errors import InterpolationResolutionError
from omegaconf.grammar_visitor import GrammarVisitor

from agentic_rl.errors import UserError

MAX_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 10_000
# A long text counts as several values, and as more if OmegaConf must parse it for references.
_CHARS_PER_VALUE, _PARSED_CHARS_PER_VALUE = 128, 4
_LOADS_PER_USE = 3  # Hydra loads a file for its header, for its defaults, and to merge it
_LIMIT = f"a config may have {MAX_DEPTH} levels and {MAX_VALUES:,} values"


def check_size(file: Path) -> None:
    if file.stat().st_size > MAX_BYTES:
        raise UserError(f"{file} is too large for a config, which may have {MAX_BYTES:,} bytes")


def check_shape(text: str, place: object) -> None:
    """Refuses YAML that is too large or too deep.

    It reads the parser's events, so nothing is built. An alias counts as all that it repeats.
    """
    values, sizes = 0, dict[str | None, int]()
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = values - before
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
            sizes[event.anchor] = MAX_VALUES  # while it is open, an alias of it is endless
            values += 1
        elif isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = _count(event.value)
            values += sizes[event.anchor]
        elif isinstance(event, yaml.AliasEvent):
            values += sizes.get(event.anchor, 1)
        if len(opened) > MAX_DEPTH or values > MAX_VALUES:
            line = event.start_mark.line + 1 if event.start_mark else "?"
            raise UserError(f"{place}, line {line}: {_LIMIT}, with its aliases spelled out")


def check_depth(tree: Any, place: object) -> None:
    """Refuses a resolved config that is too deep, as references can make it."""
    level = [tree]
    for _ in range(MAX_DEPTH):
        inner = (v for item in level for v in (item.values() if isinstance(item, dict) else item))
        level = [value for value in inner if isinstance(value, dict | list)]
    if level:
        raise too_deep(place)


def too_deep(place: object) -> UserError:
    return UserError(
        f"{place}: {_LIMIT}, with its references spelled out; does one lead back to itself?"
    )


@contextmanager
def bounded_repeats(file: Path, scheme: str) -> Iterator[None]:
    """Count what `defaults` and references bring in as they do it, and stop either at the limit.

    Hydra and OmegaConf have no hook for this, so three of their methods are wrapped meanwhile.
    `scheme` is that of the source which reads the user's files.
    """
    load, visit = CachingConfigRepository.load_config, GrammarVisitor.visitInterpolation
    create, loaded, referred = OmegaConf.create, 0, 0

    def counted_load(repository: CachingConfigRepository, config_path: str) -> Any:
        nonlocal loaded
        result = load(repository, config_path)
        if result and result.path.startswith(scheme):
            loaded += _count(result.config) + len(result.defaults_list or ())
            if loaded > _LOADS_PER_USE * MAX_VALUES:
                raise UserError(f"{file}: {_LIMIT}, with its defaults spelled out")
        return result

    def counted_visit(visitor: GrammarVisitor, reference: Any) -> Any:
        nonlocal referred
        value = visit(visitor, reference)
        referred += _count(value) + _count(reference.getText())
        if referred > MAX_VALUES:
            raise InterpolationResolutionError(f"{_LIMIT}, with its references spelled out")
        return value

    def checked_create(*args: Any, **options: Any) -> Any:
        if args and isinstance(args[0], str):  # ${oc.create:...} reads YAML, with aliases
            check_shape(args[0], "oc.create")
        return create(*args, **options)

    with (
        patch.object(OmegaConf, "create", checked_create),
        patch.object(CachingConfigRepository, "load_config", counted_load),
        patch.object(GrammarVisitor, "visitInterpolation", counted_visit),
    ):
        yield


def _count(value: Any) -> int:
    """Its keys and values. The references in it are counted when they are followed."""
    if isinstance(value, Container):
        value = OmegaConf.to_container(value)
    if isinstance(value, dict | list | tuple):
        items = [*value, *value.values()] if isinstance(value, dict) else value
        return 1 + sum(map(_count, items))
    text = str(value)
    return 1 + len(text) // (_PARSED_CHARS_PER_VALUE if "${" in text else _CHARS_PER_VALUE)
