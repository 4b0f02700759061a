"""Short labels for runs with long names."""

import re
from collections.abc import Sequence

_LONGEST = 32  # characters
# A word with the separator before it. A hyphen before a digit is none, as in "lr1e-6".
_WORD_START = re.compile(r"(?=[/_, ]|-(?!\d))")


def labels(names: Sequence[str]) -> list[str]:
    """Distinct labels. If any name is long, each keeps only the words that tell it apart."""
    if all(len(name) <= _LONGEST for name in names):
        return list(names)
    words = [_WORD_START.split(name) for name in names]
    shared = set(words[0]).intersection(*words) if len(names) > 1 else set()
    short = [_cut(_without(own, shared) or name) for own, name in zip(words, names, strict=True)]
    if len(set(short)) == len(short):
        return short
    return [f"{number}: {label}" for number, label in enumerate(short, start=1)]


def _without(words: list[str], shared: set[str]) -> str:
    kept = "".join("…" if word in shared else word for word in words if word)
    return re.sub(r"…+[/_, -]?", "…", kept) if kept.strip("…") else ""


def _cut(label: str) -> str:
    half = _LONGEST // 2
    return label if len(label) <= _LONGEST else f"{label[: half - 1]}…{label[-half:]}"
