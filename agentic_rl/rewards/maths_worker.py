"""The process behind `grade_math`: a JSON question a line in, a JSON verdict a line out."""

import json
import logging
import signal
import sys
from decimal import Decimal

from math_verify import parse, verify


def is_correct(response: str, answer: str | float) -> bool:
    # math-verify's own timeouts would count as wrong answers; the parent kills us instead.
    expected = parse(_as_latex(answer), parsing_timeout=None, raise_on_error=True)
    if not expected:
        raise ValueError(f"the reference answer {answer!r:.80} holds no maths")
    found = parse(response, parsing_timeout=None, raise_on_error=True)
    return bool(verify(expected, found, timeout_seconds=None, raise_on_error=True))


def _as_latex(answer: str | float) -> str:
    if not isinstance(answer, str):
        answer = f"{Decimal(str(answer)):f}"  # LaTeX would read 1e-06 as Euler's number less 6
    answer = answer.rpartition("####")[2].strip()
    is_marked = "\\boxed" in answer or answer.replace("\\$", "").count("$") > 1
    return answer if is_marked or not answer else f"\\boxed{{{answer}}}"


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to handle
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    verdicts, sys.stdout = sys.stdout, sys.stderr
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
