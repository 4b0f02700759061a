"""Respelling the notation that math-verify would misread."""

import re
from decimal import Decimal

_EXPONENT_FORM = re.compile(r"(?<![\w.^])(?:\d+\.?\d*|\.\d+)[eE][+-]?\d{1,3}(?!\w|\.\d)", re.ASCII)
_MAY_HOLD_EULER = re.compile(r"(?:[2-9]|[1-9]\d)e[+-][1-9]")  # "2e-1" is also twice e, less 1
# "3 x 10^8", as it is written outside LaTeX.
_POWER_OF_TEN = re.compile(
    r"(?<![\w.^,/])(\d+(?:\.\d+)?) ?[x*\u00d7\u00b7] ?10\^"
    r"(?:\{([+-]?\d{1,3})\}|\(([+-]?\d{1,3})\)|([+-]?\d{1,3}))(?![\w^]|\.\d)",
    re.ASCII,
)
_BARE_EXPONENT = re.compile(r"(?<=\b10\^)(?:-\d+|\d{2,})")
_SUPERSCRIPTS = "\u207b\u2070\u00b9\u00b2\u00b3\u2074\u2075\u2076\u2077\u2078\u2079"
_SUPERSCRIPT = re.compile(rf"(?<=10)[{_SUPERSCRIPTS}]+")
_LOWERED = str.maketrans(_SUPERSCRIPTS, "-0123456789")
_SIGNS = str.maketrans("\u2212\uff05", "-%")
_THOUSANDS_GAP = re.compile(r"(?<=\d)(?:\\[, ]|,\\!|\u202f)(?=\d{3}(?!\d))")
_PERCENT = re.compile(
    r"(?:\\[,;! ]|[ ~])?(?:\\text\{ ?(?:\\?%|percent) ?\}|\\?%|(?<![a-z])percent\b)"
)
_BARE_GAMMA = re.compile(r"\\[gG]amma(?![a-zA-Z]|\s*(?:\(|\\left))")


def readings(text: str) -> list[str]:
    """The text read in three ways. Two answers are equal if they agree in the same one.

    The first is the usual one. The second drops percent signs, as a question that asks for a
    percentage often has the reference 12.5 for 12.5%. The third takes "2e-1" to hold Euler's e.
    """
    text = _THOUSANDS_GAP.sub("", text.translate(_SIGNS))
    text = _SUPERSCRIPT.sub(lambda raised: f"^{{{raised[0].translate(_LOWERED)}}}", text)
    text = _POWER_OF_TEN.sub(lambda power: f"{power[1]}E{power[power.lastindex or 0]}", text)
    text = _BARE_GAMMA.sub("\u03b3", text)  # ANTLR 4.9's parser knows \gamma only as a function
    usual = _EXPONENT_FORM.sub(_in_full, text)
    with_euler = _EXPONENT_FORM.sub(
        lambda number: number[0] if _MAY_HOLD_EULER.fullmatch(number[0]) else _in_full(number), text
    )
    return [usual, _PERCENT.sub("", usual), with_euler]


def as_latex(box: str) -> str:
    """A box's contents, with a percent sign and an exponent of 10 as the parser needs them."""
    box = _BARE_EXPONENT.sub(r"{\g<0>}", box)
    return _PERCENT.sub(lambda sign: _percent_after(box[sign.start() - 1 : sign.start()]), box)


def _percent_after(character: str) -> str:
    return "\\%" if character.isdigit() else " / 100"


def _in_full(number: re.Match[str]) -> str:
    return f"{Decimal(number[0]):f}"
