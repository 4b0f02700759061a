"""Checking `rollout.engine_options` against what an engine may be told."""

import difflib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

_KINDS = {
    int: "a whole number",
    float: "a number with a decimal point",
    bool: "true or false",
    str: "a name",
    list: "a list",
}


@dataclass(frozen=True)
class EngineOptions:
    tunable: Mapping[str, type]  # the kind of each one's value; a dotted name is a key of a mapping
    refused: Mapping[str, str]  # each reason, with patterns of names; the first that matches counts
    unknown: str  # what is said of any other name

    @property
    def mappings(self) -> set[str]:
        return {name.partition(".")[0] for name in self.tunable if "." in name}

    def problems(self, options: Mapping[str, Any]) -> Iterator[str]:
        """Yields a message for each option that cannot be passed to the engine."""
        for name, value in options.items():
            place = f"rollout.engine_options.{name}"
            if name in self.mappings and isinstance(value, Mapping):
                inner = ((f"{name}.{key}", each) for key, each in value.items())
                yield from filter(None, (self._problem(*option) for option in inner))
            elif name in self.mappings:
                yield f"{place} should be a mapping"
            elif "." in name:
                yield f"{place} should be written as a mapping within a mapping"
            elif problem := self._problem(name, value):
                yield problem

    def _problem(self, name: str, value: Any) -> str | None:
        place = f"rollout.engine_options.{name}"
        if kind := self.tunable.get(name):
            return None if type(value) is kind else f"{place} should be {_KINDS[kind]}"
        for reason, patterns in self.refused.items():
            if any(fnmatchcase(name, pattern) for pattern in patterns.split()):
                return f"{place} is refused: {reason}"
        close = difflib.get_close_matches(name, [*self.tunable, *self.mappings], n=1, cutoff=0.8)
        hint = f"; did you mean {close[0]}?" if close else ""
        if "." in name:
            return f"{place} is not known to keep log-probs exact and weights replaceable{hint}"
        return f"{place} is {self.unknown}{hint}"
