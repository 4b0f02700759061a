"""Grading short answers and the form of a reply."""

import re
import string
import unicodedata
from collections import Counter
from collections.abc import Sequence

from agentic_rl.rewards.answers import after_thought

_ARTICLES = {"a", "an", "the"}
_WORD = re.compile(r"[\u3040-\u30ff\u3400-\u9fff]|[^\s\u3040-\u30ff\u3400-\u9fff]+")
# -5 and .5 are not 5, nor is 3.5 35, nor 1e-5 1e5.
_NUMBER_MARK = re.compile(r"(?:(?<!\w)|(?<=\de))-(?=\.?\d)|(?:(?<=\d)[./^]|(?<![\w.])\.)(?=\d)")


def grade_exact(response: str | None, answers: str | Sequence[str]) -> float:
    """1.0 if it equals any answer but for case, punctuation, articles and spaces.

    That is SQuAD's rule, except that a number keeps its signs, point, slash and exponent.
    """
    return float(_words(after_thought(response)) in _references(answers))


def grade_f1(response: str | None, answers: str | Sequence[str]) -> float:
    """The best overlap of its words with an answer's."""
    found = Counter(_words(after_thought(response)))
    return max(
        2 * (found & Counter(wanted)).total() / (found.total() + len(wanted))
        for wanted in _references(answers)
    )


def grade_format(response: str | None, pattern: str) -> float:
    """1.0 if the whole response, without outer blanks, fits the regular expression."""
    return float(response is not None and bool(re.fullmatch(pattern, response.strip(), re.DOTALL)))


def _references(answers: str | Sequence[str]) -> list[list[str]]:
    references = [_words(answer) for answer in ([answers] if isinstance(answers, str) else answers)]
    if not any(references):
        raise ValueError(f"there is no reference answer in {answers!r:.80}")
    return list(filter(None, references))


def _words(text: str) -> list[str]:
    """The words to compare. An answer that is only an article or a sign, such as "A", keeps it."""
    if not isinstance(text, str):
        raise TypeError(f"an answer must be a string, not {text!r:.80}")
    plain = unicodedata.normalize("NFKC", text).casefold()
    kept = (
        c for at, c in enumerate(plain) if not _is_punctuation(c) or _NUMBER_MARK.match(plain, at)
    )
    words = _WORD.findall("".join(kept))
    return [word for word in words if word not in _ARTICLES] or words or plain.split()


def _is_punctuation(char: str) -> bool:
    return char in string.punctuation or unicodedata.category(char).startswith("P")
