"""Dealing `agent.options`, and what `agent.setup` yields, to the functions that name them."""

import difflib
import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from agentic_rl.errors import UserError

_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


@dataclass(frozen=True)
class Keywords:
    """The keyword arguments that one of the user's functions takes, beside those that we give."""

    key: str  # that names the function
    parameters: Mapping[str, inspect.Parameter]
    takes_any: bool

    @classmethod
    def of(
        cls, key: str, function: Callable[..., Any], first: int = 0, given: Collection[str] = ()
    ) -> "Keywords":
        """We give its `first` arguments by position, and those in `given` by name."""
        parameters = list(inspect.signature(function).parameters.values())
        own = {p.name: p for p in parameters[first:] if p.kind in _BY_NAME and p.name not in given}
        return cls(key, own, any(p.kind is p.VAR_KEYWORD for p in parameters))

    def among(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Returns those that it takes, which must include all that it needs."""
        for name, parameter in self.parameters.items():
            if parameter.default is parameter.empty and name not in values:
                raise UserError(f"{self.key} needs the argument {name}; give it in agent.options")
        return {k: v for k, v in values.items() if self.takes_any or k in self.parameters}


def require_taken(source: str, names: Collection[str], takers: Collection[Keywords]) -> None:
    """Refuses a name that no function takes, as a misspelt one would leave a default in force."""
    if any(taker.takes_any for taker in takers):
        return
    known = [name for taker in takers for name in taker.parameters]
    if unknown := next((name for name in names if name not in known), None):
        close = difflib.get_close_matches(str(unknown), known, n=1)
        raise UserError(
            f"{source}: {unknown} is no argument of {' or '.join(taker.key for taker in takers)}"
            + (f"; did you mean {close[0]}?" if close else "")
        )
