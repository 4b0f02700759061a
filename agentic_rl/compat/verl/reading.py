"""Reading verl's keys, and saying which are unknown or cannot be honoured."""

import difflib
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from typing import Any

from agentic_rl.compat.foreign_config import (
    ForeignConfig,
    Keys,
    RowCounter,
    dotted,
)
from agentic_rl.compat.verl.keys import (
    DERIVED,
    IDLE,
    LIMITED,
    RENAMED,
)
from agentic_rl.errors import UserError

OURS = {name: own for name, (own, _) in RENAMED.items()} | DERIVED
_KINDS: dict[type, tuple[Any, ...]] = {
    int: ("a whole number", int),
    float: ("a number", int, float),
    bool: ("true or false", bool),
    str: ("text", str),
    list: ("a list", list),
    dict: ("a mapping", dict),
}


def is_verl(tree: dict[str, Any]) -> bool:
    data = tree.get("data")
    return "actor_rollout_ref" in tree or (isinstance(data, dict) and "train_files" in data)


def hint(key: str, value: Any) -> str:
    """The end of the error for an unknown key in a config of ours, if that key is verl's."""
    for name in _flat({key: value}) or [key]:
        if (own := _lookup(OURS, name)) or (limit := _lookup(LIMITED, name)):
            return f"; {name} is verl's key, and {_ours_is(own or limit[1])}"
    return ""


def _flat(tree: dict[Any, Any]) -> Keys:
    values = dotted(tree, lambda name: name not in OURS)
    # `_target_` is Hydra's note of a class.
    return {name: value for name, value in values.items() if name.split(".")[-1] != "_target_"}


def _lookup(table: dict[str, Any], name: str) -> Any:
    return next((found for pattern, found in table.items() if fnmatchcase(name, pattern)), None)


def _ours_is(own: str | None) -> str:
    return f"ours is {own}" if own else "we have none like it"


class VerlJob(ForeignConfig):
    def __init__(self, tree: dict[str, Any], own_keys: Keys, rows_of: RowCounter) -> None:
        self.given = _flat(tree)  # with the nulls
        super().__init__(self.given, own_keys, rows_of)
        self.keys: Keys = {}

    def put(self, keys: Keys) -> None:
        self.keys |= {key: value for key, value in keys.items() if value is not None}

    def __getitem__(self, own_key: str) -> Any:
        """What the run will use, as far as it is translated."""
        translated, own = self.keys.get(own_key), self._own_keys.get(own_key)
        is_bad = type(translated) in (int, float) and type(own) not in (int, float)
        return translated if own is None or is_bad else own  # the schema names a bad one

    def value(self, name: str, default: Any) -> Any:
        """A type in place of the default gives None for a key that is not set."""
        if isinstance(default, type):
            return self._get(name, None, *_KINDS[default])
        return self._get(name, default, *_KINDS[type(default)])

    def texts(self, name: str) -> Any:
        return self._get(name, None, "text or a list", str, list)

    def pick(self, name: str, meanings: dict[str, Any]) -> Any:
        return self.choice(name, meanings, OURS[name])

    def refuse(self, name: str, why: str) -> None:
        """Refuses verl's key, unless the user has set the key of ours that replaces it."""
        if (own := OURS[name]) not in self._own_keys:
            raise UserError(f"{name}={self.given.get(name)} cannot be honoured: {why}; see {own}")

    def problems(self, our_names: Iterable[str]) -> Iterator[str]:
        for name in self.unread():
            if _lookup(OURS, name):
                continue
            if limit := _lookup(LIMITED, name):
                (allowed, own), value = limit, self.given[name]
                if value in allowed:
                    self.accept(name)
                elif own not in self._own_keys:
                    remedy = f"Set it to {allowed[0]}" if allowed else "Remove it"
                    yield (
                        f"{name}={value} cannot be honoured. {remedy}; "
                        + (f"our nearest is {own}" if own else _ours_is(None))
                    )
            elif not any(fnmatchcase(name, pattern) for pattern in IDLE):
                yield self._unknown(name, our_names)

    @staticmethod
    def _unknown(name: str, our_names: Iterable[str]) -> str:
        if ".override_" in name:
            return f"{name} cannot be honoured. Remove it; {_ours_is(None)}"
        # A pattern is tried in the key's own section, so that its typos are found too.
        section = name.rpartition(".")[0]
        known = (key.replace("*.", f"{section}.", 1) for key in (*OURS, *LIMITED, *IDLE))
        names = [*(key for key in known if "*" not in key), *our_names]
        close = difflib.get_close_matches(name, names, n=1)
        return f"unknown key {name}{f'; did you mean {close[0]}?' if close else ''}"
