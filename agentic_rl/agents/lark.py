"""Pieces of grammars, in llguidance's dialect of Lark."""

import itertools
import json
import re

from agentic_rl.agents.text import TextCodec


def terminals(codec: TextCodec, text: str) -> list[str]:
    """The text as Lark's terminals: markup by its id, and the rest as strings."""
    vocabulary, found = codec.grammars.vocabulary, list[str]()
    ids = codec.encode(text, continues=True)
    for is_markup, run in itertools.groupby(ids, vocabulary.is_special_token):
        if is_markup:
            found += (f"<[{id}]>" for id in run)
        else:
            found.append(json.dumps(vocabulary.decode_str(list(run)), ensure_ascii=False))
    return found


def up_to(rule: str, terminal: str, *, before_token: bool = False) -> tuple[str, str]:
    """The head and the body of a rule for any text and then the terminal, which a token may follow.

    A terminal that is plain text would be read as more of the text, but for `lazy`.
    """
    if terminal[0] == "<":
        return rule, f"TEXT? {terminal}"
    if before_token:  # which ends the text by itself, so the text may hold the terminal too
        return rule, regex(f"(?s:.*){literally(json.loads(terminal))}")
    return f"{rule}[lazy]", f"/(?s:.*)/ {terminal}"


def regex(pattern: str) -> str:
    """The terminal for a regular expression."""
    spelled = {"/": r"\/", "\n": r"\n", "\r": r"\r"}
    return "/" + re.sub(r"\\.|[/\n\r]|\\\Z", lambda c: spelled.get(c[0], c[0]), pattern) + "/"


def literally(text: str) -> str:
    """A regular expression for just this text. Rust's refuse some of `re.escape`'s escapes."""
    return re.sub(r"[\\.+*?()|\[\]{}^$#&~-]", r"\\\g<0>", text)
