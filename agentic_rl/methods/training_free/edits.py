"""Changes to a library, as a model writes them.

They are lines and not JSON, in which a model's "\\frac" or "\\times" would silently lose a letter.
"""

import re
from dataclasses import dataclass

from agentic_rl.agents.library import Lessons

_EDIT = re.compile(r"(ADD|MODIFY|MERGE|DELETE)\b([^:]*)(?::\**(.*))?", re.IGNORECASE)
_FORMS = {  # whether it has a text, and the fewest and most ids
    "ADD": (True, 0, 0),
    "MODIFY": (True, 1, 1),
    "MERGE": (True, 2, 99),
    "DELETE": (False, 1, 99),
}
# The last three are the prompt's own placeholders.
_NO_LESSON = (
    "",
    "none",
    "the new lesson",
    "the lesson in its new wording",
    "the one lesson that replaces them",
)
_CHARS_A_WORD = 16  # bounds a language without spaces


class MalformedReplyError(Exception):
    """A reply that cannot be parsed. The message is shown to the model, which tries again."""


@dataclass(frozen=True)
class Edit:
    kind: str
    ids: tuple[str, ...] = ()
    text: str = ""

    def __str__(self) -> str:
        return " ".join([self.kind, *self.ids]) + (f": {self.text}" if self.text else "")


def last_block(reply: str, tag: str) -> str:
    """Only at the very end: before that, the model may be quoting an episode."""
    _, opening, rest = reply.rpartition(f"<{tag}>")
    body, closing, after = rest.partition(f"</{tag}>")
    if not (opening and closing) or re.search(r"\w", after):
        raise MalformedReplyError(f"it must end with a block from <{tag}> to </{tag}>")
    return body.strip()


def parse_edits(reply: str, lessons: Lessons, most: int, max_words: int) -> list[Edit]:
    lines = (line.strip().lstrip("-* ") for line in last_block(reply, "edits").splitlines())
    edits = [_parse(line, lessons) for line in lines if line and line.rstrip(".").upper() != "NONE"]
    if len(edits) > most:
        raise MalformedReplyError(f"it may have at most {most} edit(s)")
    for edit in edits:
        if len(edit.text.split()) > max_words or len(edit.text) > _CHARS_A_WORD * max_words:
            raise MalformedReplyError(f"a lesson may have at most {max_words} words")
    return edits


def _parse(line: str, lessons: Lessons) -> Edit:
    if not (found := _EDIT.fullmatch(line)):
        raise MalformedReplyError("each line must begin with ADD, MODIFY, MERGE or DELETE")
    known = {id.casefold(): id for id in lessons}
    named = re.findall(r"[^\s,\[\]*`]+", found[2])
    ids = tuple(dict.fromkeys(known.get(id.casefold(), id) for id in named))
    kind, text = found[1].upper(), (found[3] or "").strip()
    has_text, fewest, most = _FORMS[kind]
    if (has_text and text.rstrip(".").casefold() in _NO_LESSON) or not fewest <= len(ids) <= most:
        raise MalformedReplyError(f"a {kind} line does not have the form shown")
    if unknown := [id for id in ids if id not in lessons]:
        if kind == "MODIFY" and re.fullmatch(r"G\d+", unknown[0]):
            return Edit("ADD", (), text)
        raise MalformedReplyError(f"the library has no {unknown[0]:.20}")
    return Edit(kind, ids, text if has_text else "")


def applied(edits: list[Edit], lessons: Lessons) -> Lessons:
    """A deletion or a merge beats a modification. Repeats are dropped, and the rest renumbered."""
    gone = {id for edit in edits if edit.kind in ("DELETE", "MERGE") for id in edit.ids}
    modified = {edit.ids[0]: edit.text for edit in edits if edit.kind == "MODIFY"}
    kept = [text for id, text in (lessons | modified).items() if id not in gone]
    added = [edit.text for edit in edits if edit.kind in ("ADD", "MERGE")]
    return renumbered(kept + added)


def renumbered(texts: list[str]) -> Lessons:
    return {f"G{number}": text for number, text in enumerate(dict.fromkeys(texts))}
