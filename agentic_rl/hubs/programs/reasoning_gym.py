"""Making and grading the items of a reasoning-gym data set."""

import ast
import dataclasses
import difflib
import random
import resource
import sys
from typing import Any

from reasoning_gym.composite import DatasetSpec
from reasoning_gym.factory import DATASETS, create_dataset
from reasoning_gym.utils import SYSTEM_PROMPTS, extract_answer

from agentic_rl.hubs.programs.serving import Host, RefusedError, seed_globals, serve_forked

_SIZE = 10**6  # a few data sets have no item past their size, and it must not change on a resume
_GRADING_BYTES = 2**32  # even an answer of literals can ask for any amount of memory
_SYMPYS_OWN = b"from sympy import *"  # it runs this before each expression
_DATA = (
    *(ast.Expression, ast.Constant, ast.List, ast.Tuple, ast.Set, ast.Dict, ast.Load),
    *(ast.BinOp, ast.UnaryOp, ast.operator, ast.unaryop),
)
_MATHS = {
    *("Symbol", "Integer", "Float", "Rational", "pi", "exp", "log", "ln", "sqrt", "Abs", "abs"),
    *("sin", "cos", "tan", "cot", "sec", "csc", "asin", "acos", "atan", "sinh", "cosh", "tanh"),
    "factorial",
}


def serve(host: Host) -> None:
    # Item i has the seed `seed + i`, so neighbouring seeds would share nearly all their items.
    seed = random.Random(host.config["seed"]).randrange(2**30)
    seed_globals(seed)
    items = _Items(_dataset(host.config["env"], host.config["options"], seed), seed)
    host.ready(system_prompt=SYSTEM_PROMPTS["default"].strip())
    serve_forked(host, {"task": items.task, "grade": items.grade})


def _dataset(name: str, options: dict[str, Any], seed: int) -> Any:
    if name not in DATASETS:
        close = difflib.get_close_matches(name, DATASETS, cutoff=0)
        raise RefusedError(f"reasoning-gym has no such data set; the nearest: {', '.join(close)}")
    known = [
        f.name for f in dataclasses.fields(DATASETS[name][1]) if f.name not in ("seed", "size")
    ]
    if unknown := [key for key in options if key not in known]:
        raise RefusedError(f"hub.options cannot have {unknown[0]}; it takes {', '.join(known)}")
    if name == "composite":
        specs = ({"weight": 1, "config": {}} | spec for spec in options.get("datasets", ()))
        options = options | {"datasets": [DatasetSpec(**spec) for spec in specs]}
    return create_dataset(name, **options, seed=seed, size=_SIZE)


@dataclasses.dataclass(frozen=True)
class _Items:
    dataset: Any
    seed: int

    def _item(self, index: int) -> dict[str, Any]:
        seed_globals(self.seed + index)
        return self.dataset[index]

    def task(self, index: int) -> dict[str, Any]:
        item = self._item(index)
        return {
            "question": item["question"],
            "answer": None if item["answer"] is None else str(item["answer"]),
            "data_source": item["metadata"].get("source_dataset"),
            "index": index,
        }

    def grade(self, index: int, question: str, reply: str) -> float:
        """The item is made again, as its grader needs objects that JSON cannot hold."""
        if (item := self._item(index))["question"] != question:
            raise RefusedError(f"the data set made another question for item {index} this time")
        answer = extract_answer(reply)
        if not (answer := reply.strip() if answer is None else answer):
            return 0.0
        resource.setrlimit(resource.RLIMIT_AS, (_GRADING_BYTES, _GRADING_BYTES))
        sys.addaudithook(_refuse_code)
        try:
            return float(self.dataset.score_answer(answer, item))
        except _CodeInAnswer:
            return 0.0


class _CodeInAnswer(BaseException):
    """Not an `Exception`, which a grader might catch and give part of the reward for."""


def _refuse_code(event: str, arguments: tuple[Any, ...]) -> None:
    """Several graders pass the model's answer to `eval`, which may then see only data and maths."""
    if event != "compile":
        return
    caller = sys._getframe(1).f_globals.get("__name__", "")
    is_sympy = caller.startswith("sympy.parsing")
    if not (is_sympy or caller.startswith("reasoning_gym")) or arguments[0] == _SYMPYS_OWN:
        return
    # As text, since `eval` ignores a comment that names an encoding, and bytes would obey it.
    for node in ast.walk(ast.parse(arguments[0].decode().strip(), mode="eval")):
        if not _is_harmless(node, is_sympy=is_sympy):
            raise _CodeInAnswer


def _is_harmless(node: ast.AST, *, is_sympy: bool) -> bool:
    """SymPy has by now put `Symbol` or `Function` around each name that it does not know."""
    if isinstance(node, ast.Name):
        return is_sympy and (len(node.id) == 1 or node.id in _MATHS)
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
        return node.func.id in _MATHS  # SymPy's `S` and `N` would evaluate a string
    return isinstance(node, _DATA)
