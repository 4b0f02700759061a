"""Reading another framework's config, for a translation to our keys."""

from collections.abc import Callable
from typing import Any

from agentic_rl.errors import UserError

RowCounter = Callable[[Any], int]  # of the training tasks, given a value for `data.train`
Keys = dict[str, Any]  # by dotted name
KL_ESTIMATORS = {"kl": "k1", "mse": "k2", "low_var_kl": "k3"}
VERL_DUAL_CLIP = 3.0
NO_TIMEOUT_S = 7 * 24 * 3600


def dotted(tree: dict[Any, Any], is_section: Callable[[str], bool], prefix: str = "") -> Keys:
    """A mapping stays one value unless `is_section` of its dotted name."""
    values: Keys = {}
    for key, value in tree.items():
        name = f"{prefix}{key}"
        is_opened = isinstance(value, dict) and is_section(name)
        values |= dotted(value, is_section, f"{name}.") if is_opened else {name: value}
    return values


class ForeignConfig:
    """Another framework's keys, by dotted name.

    It notes which were read, so that none is dropped silently.
    """

    def __init__(self, values: Keys, own_keys: Keys, rows_of: RowCounter) -> None:
        self.rows_of = rows_of
        self.substitutions: list[str] = []
        self._values = {name: value for name, value in values.items() if value is not None}
        self._own_keys = own_keys
        self._read: set[str] = set()

    def unread(self) -> list[str]:
        return [name for name in self._values if name not in self._read]

    def warnings(self) -> list[str]:
        unread = ", ".join(self.unread())
        return self.substitutions + [f"these keys have no effect here: {unread}"] * bool(unread)

    def effective(self, own_key: str, translated: Any) -> Any:
        """The user's value if it has the right type (the schema names a bad one), else ours."""
        value = self._own_keys.get(own_key)
        return value if value and type(value) is type(translated) else translated

    def sets(self, own_key: str) -> bool:
        return bool(self._own_keys.get(own_key))

    def accept(self, *names: str) -> None:
        self._read.update(names)

    def text(self, name: str, default: Any = ...) -> Any:
        return self._get(name, default, "text", str)

    def flag(self, name: str) -> bool:
        return self._get(name, False, "true or false", bool)

    def number(self, name: str, default: float) -> float:
        return self._get(name, default, "a number", int, float)

    def whole(self, name: str, default: Any = ..., least: int = 1) -> int:
        value = self._get(name, default, "a whole number", int)
        if name in self._values and value < least:
            raise UserError(f"{name} should be at least {least}, not {value}")
        return value

    def choice(self, name: str, meanings: dict[str, Any], own_key: str | None = None) -> Any:
        """The meaning of the key's value. The first is the default, and any other value is refused.

        If the user has set `own_key`, which replaces this key, that is the meaning.
        """
        value = self.text(name, next(iter(meanings)))
        if own_key and self.sets(own_key):
            return self._own_keys[own_key]
        if value not in meanings:
            remedy = f"; change it, or set {own_key}" if own_key else ""
            raise UserError(f"{name} should be {' or '.join(meanings)}, not {value!r}{remedy}")
        return meanings[value]

    def _get(self, name: str, default: Any, kind: str, *types: type) -> Any:
        self._read.add(name)
        if name not in self._values and default is ...:
            raise UserError(f"{name} is required")
        if name in self._values and type(self._values[name]) not in types:
            raise UserError(f"{name} should be {kind}, not {self._values[name]!r}")
        return self._values.get(name, default)
