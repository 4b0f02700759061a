"""How large a config may be. Beyond this, composing it could take hours or all the memory."""

from pathlib import Path

import yaml

from agentic_rl.core.errors import UserError

MAX_BYTES = 2**20
MAX_DEPTH = 32
MAX_VALUES = 10_000


def check_size(file: Path) -> None:
    if file.stat().st_size > MAX_BYTES:
        raise UserError(f"{file} is too large for a config, which may have {MAX_BYTES:,} bytes")


def check_shape(text: str, place: object) -> None:
    """From the parser's events, so nothing is built. An alias counts as all that it repeats."""
    values, sizes = 0, dict[str | None, int]()
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = values - before
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, values))
            sizes[event.anchor] = MAX_VALUES  # while it is open, an alias of it is endless
        values += sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(opened) > MAX_DEPTH or values > MAX_VALUES:
            line = event.start_mark.line + 1 if event.start_mark else "?"
            raise UserError(
                f"{place}, line {line}: a config may have {MAX_DEPTH} levels and {MAX_VALUES:,} "
                "values, with its aliases spelled out"
            )
