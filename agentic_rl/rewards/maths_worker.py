"""The process behind `grade_math`: a JSON question a line in, a JSON verdict a line out."""

import json
import logging
import re
import signal
import sys
from decimal import Decimal
from functools import lru_cache
from typing import Any

import sympy
from latex2sympy2_extended.antlr_parser import PSParser
from latex2sympy2_extended.math_normalization import extract_boxed_content
from math_verify import LatexExtractionConfig, grader, parse, verify

from agentic_rl.rewards.answers import final_box, from_last_conclusion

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
_library_numeric_eq = grader.sympy_numeric_eq
_SIX_PLACES, _FIVE_DIGITS, _FLOAT_ERROR = 5e-7, 5e-5, 1e-14
_DIGITS = 60  # to which expressions are evaluated
_BOX_FIRST = [LatexExtractionConfig(boxed_match_priority=0)]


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


def patch_math_verify() -> None:
    # Hydra pins ANTLR 4.9. The parser for it lacks this method, which every percentage calls.
    if not hasattr(PSParser.AtomContext, "FUNC_GAMMA"):
        PSParser.AtomContext.FUNC_GAMMA = lambda self: None
    grader.sympy_numeric_eq = _numeric_eq


def _numeric_eq(a: Any, b: Any, places: int, _digits: int) -> bool:
    """Whether two values agree. The library's tolerance is absolute, so all tiny numbers do."""
    x, y = grader.safe_sympy_doit(a), grader.safe_sympy_doit(b)
    if not all(isinstance(v, sympy.Expr) and v.is_number and v.is_finite for v in (x, y)):
        return _library_numeric_eq(a, b, places, _DIGITS)
    gap, *sizes = (abs(value.evalf(_DIGITS)) for value in (x - y, x, y))
    size = max(sizes)
    if x.has(sympy.Float) or y.has(sympy.Float):
        return bool(gap <= max(min(_SIX_PLACES, _FIVE_DIGITS * size), _FLOAT_ERROR * size))
    return bool(gap <= _FLOAT_ERROR * size) and _library_numeric_eq(x, y, places, _DIGITS)


def is_correct(response: str, answer: str, timeout_s: float) -> bool:
    """Whether the response gives the answer. SIGPROF ends the process if it takes too long."""
    references = readings(answer)
    if not all(_expected(reference) for reference in references[::2]):
        raise ValueError(f"the reference answer {answer!r:.80} holds no maths")
    # This counts processor time, so a busy machine cannot make a right answer wrong. Unlike
    # math-verify's own alarm, it also stops a computation inside C code.
    signal.setitimer(signal.ITIMER_PROF, timeout_s)
    try:
        pairs = dict.fromkeys(zip(references, readings(response), strict=True))
        return any(verify(_expected(a), _found(r), timeout_seconds=None) for a, r in pairs)
    except (ArithmeticError, MemoryError, RecursionError, ValueError):  # too large or deep to read
        return False
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)


@lru_cache(maxsize=256)
def _expected(answer: str) -> list[Any]:
    answer = answer.rpartition("####")[2].strip()
    if final_box(answer) is not None:
        return _parse_box(extract_boxed_content(answer, "last"))  # with each of its parts
    if answer.replace("\\$", "").count("$") > 1:
        return parse(answer, parsing_timeout=None, raise_on_error=True)
    return _parse_box(answer)


def _found(response: str) -> list[Any]:
    """The values that the response can be taken to give. A box overrides all before it."""
    response = from_last_conclusion(response)
    if (box := final_box(response)) is None:
        return parse(response, parsing_timeout=None)
    if not box:
        return []
    # The library also joins boxes that have a few words between them, for answers of many parts.
    parts = extract_boxed_content(response, "last")
    return [value for text in dict.fromkeys([box, parts]) for value in _parse_box(text)]


def _parse_box(box: str) -> list[Any]:
    if not box:
        return []
    boxed = f"\\boxed{{{as_latex(box)}}}"
    return parse(boxed, _BOX_FIRST, extraction_mode="first_match", parsing_timeout=None)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    verdicts, sys.stdout = sys.stdout, sys.stderr
    patch_math_verify()
    # math-verify hides its parser's faults as wrong answers. This also loads it, off the clock.
    if not is_correct("It is 1/2.", "50\\%", timeout_s=0):
        sys.exit("math-verify cannot read a percentage; reinstall agentic_rl's dependencies")
    print(json.dumps("ready"), file=verdicts, flush=True)
    for line in sys.stdin:
        verdict: dict[str, object]
        try:
            verdict = {"correct": is_correct(**json.loads(line))}
        except Exception as error:
            verdict = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps(verdict), file=verdicts, flush=True)


if __name__ == "__main__":
    main()
