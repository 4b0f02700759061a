"""Writes the task files. No pair of numbers is used twice, so none is in both."""

import itertools
import json
import operator
import random
from collections.abc import Callable
from pathlib import Path

from agent import OPERATIONS, PROMPT

PHRASINGS = [
    ("What is {a} plus {b}?", operator.add),
    ("What is {a} minus {b}?", operator.sub),
    ("What is {a} times {b}?", operator.mul),
    ("Add {a} and {b}.", operator.add),
    ("Subtract {b} from {a}.", operator.sub),
    ("Multiply {a} by {b}.", operator.mul),
]
SIZES = {"train.jsonl": 240, "test.jsonl": 60}
DEMONSTRATIONS = 36  # of the training tasks


def main() -> None:
    all_pairs = list(itertools.product(range(100, 1000), range(10, 100)))
    pairs = random.Random(0).sample(all_pairs, sum(SIZES.values()))
    tasks = (
        {"question": phrasing.format(a=a, b=b), "answer": str(operation(a, b))}
        for (a, b), (phrasing, operation) in zip(pairs, itertools.cycle(PHRASINGS))
    )
    for name, size in SIZES.items():
        lines = [json.dumps(task) + "\n" for task in itertools.islice(tasks, size)]
        Path(__file__).with_name(name).write_text("".join(lines))
    shown = zip(pairs[:DEMONSTRATIONS], itertools.cycle(PHRASINGS))
    lines = [json.dumps({"messages": demonstration(*pair, *way)}) + "\n" for pair, way in shown]
    Path(__file__).with_name("demonstrations.jsonl").write_text("".join(lines))


def demonstration(a: int, b: int, phrasing: str, operation: Callable) -> list[dict]:
    sign = next(sign for sign, known in OPERATIONS.items() if known is operation)
    return [
        *PROMPT,
        {"role": "user", "content": phrasing.format(a=a, b=b)},
        {"role": "assistant", "content": f"<calc>{a}{sign}{b}</calc>"},
        {"role": "user", "content": f"Result: {operation(a, b)}"},
        {"role": "assistant", "content": f"The answer is {operation(a, b)}."},
    ]


if __name__ == "__main__":
    main()
