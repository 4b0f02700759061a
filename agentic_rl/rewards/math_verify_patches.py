"""Two repairs to math-verify. They apply only inside the grader's own process."""

from typing import Any

import sympy
from latex2sympy2_extended.antlr_parser import PSParser
from math_verify import grader

_library_numeric_eq = grader.sympy_numeric_eq
_SIX_PLACES, _FIVE_DIGITS, _FLOAT_ERROR = 5e-7, 5e-5, 1e-14
_DIGITS = 60  # to which expressions are evaluated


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
