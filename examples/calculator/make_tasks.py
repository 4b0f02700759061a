"""Writes train.jsonl and test.jsonl. No pair of numbers is used twice, so none is in both."""

import itertools
import json
import operator
import random
from pathlib import Path

PHRASINGS = [
    ("What is {a} plus {b}?", operator.add),
    ("What is {a} minus {b}?", operator.sub),
    ("What is {a} times {b}?", operator.mul),
    ("Add {a} and {b}.", operator.add),
    ("Subtract {b} from {a}.", operator.sub),
    ("Multiply {a} by {b}.", operator.mul),
]
SIZES = {"train.jsonl": 240, "test.jsonl": 60}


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


if __name__ == "__main__":
    main()
