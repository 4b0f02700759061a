"""Finding a reply's answer: the text after its thought, and the final box in that."""

import re
from itertools import pairwise

# Most models' marks, then Mistral's and gpt-oss's.
_THOUGHT_START = re.compile(r"<think>|\[THINK\]|<\|channel\|>analysis")
_THOUGHT_END = re.compile(r"</think>|\[/THINK\]|<\|channel\|>final<\|message\|>")
_BRACE = re.compile(r"(?P<box>\\(?:boxed|fbox)\s*\{)|\\.|[{}]", re.DOTALL)
# What stands between the boxes of one list, as in "$\boxed{1}$ and $y = \boxed{2}$".
_SEPARATOR = re.compile(r"[,;\uff0c\u3001\u548c\u6216]|\b(?:and|or)\b")
_MARKUP = re.compile(r"\\(?:text|q?quad|[()\[\], ])|[\s${}*]|\b[a-zA-Z](?:_\{?\w+\}?)?\s*=")
_CONCLUSION = re.compile(r"final answer is:?\s*(?=[$\d-]|\\[(\[])", re.IGNORECASE)


def after_thought(response: str | None) -> str:
    """The text after the last thought, or nothing if one is left unfinished.

    None is `use_tools`' answer if the model gave none. That is a wrong answer, not a fault.
    """
    if response is None:
        return ""
    if not isinstance(response, str):
        raise TypeError(f"response must be a string, such as reply.text, not {response!r:.80}")
    answer = _THOUGHT_END.split(response)[-1]
    return "" if _THOUGHT_START.search(answer) else answer


def from_last_conclusion(text: str) -> str:
    """The text from its last "final answer is 7", or all of it if a box comes after that."""
    start = max((found.start() for found in _CONCLUSION.finditer(text)), default=0)
    return text if _boxes(text[start:]) else text[start:]


def final_box(text: str) -> str | None:
    """What the last box holds: None if there is no box, and "" if it is cut off.

    Boxes that are only separated by a comma, "and" or "or" make one list, so hedging does not pay.
    """
    if not (boxes := _boxes(text)):
        return None
    listed = [boxes[-1]]
    for later, earlier in pairwise(reversed(boxes)):
        between = text[earlier.stop + 1 : text.rfind("\\", 0, later.start)]
        if not _SEPARATOR.search(between) or _MARKUP.sub("", _SEPARATOR.sub(" ", between)):
            break
        listed.append(earlier)
    if boxes[-1].stop == len(text):
        return ""
    return ", ".join(dict.fromkeys(text[box].strip() for box in reversed(listed)))


def _boxes(text: str) -> list[slice]:
    """Where each box's contents are. An unclosed one runs to the end; an empty one is left out."""
    ends: dict[int, int] = {}
    opened: list[int] = []
    for brace in _BRACE.finditer(text):
        if brace["box"]:
            ends[brace.end()] = len(text)
        if brace["box"] or brace[0] == "{":
            opened.append(brace.end())
        elif brace[0] == "}" and opened and (start := opened.pop()) in ends:
            ends[start] = brace.start()
    return [slice(a, b) for a, b in ends.items() if b == len(text) or text[a:b].strip()]
