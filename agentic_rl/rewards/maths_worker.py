"""The process behind `grade_math`: a JSON question a line in, a JSON verdict a line out."""

import json
import logging
import signal
import sys
from functools import lru_cache
from typing import Any

from latex2sympy2_extended.math_normalization import extract_boxed_content
from math_verify import LatexExtractionConfig, parse, verify

from agentic_rl.rewards.answers import final_box, from_last_conclusion
from agentic_rl.rewards.math_verify_patches import patch_math_verify
from agentic_rl.rewards.notation import as_latex, readings

_BOX_FIRST = [LatexExtractionConfig(boxed_match_priority=0)]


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
