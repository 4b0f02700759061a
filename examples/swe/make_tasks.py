#!/usr/bin/env python3
"""Writes small repositories that each have one wrong operator, with an issue and hidden tests."""

import json
import operator
import random
from pathlib import Path

FOLDER = Path(__file__).parent
OPERATORS = {"+": operator.add, "-": operator.sub, "*": operator.mul, "%": operator.mod}
FUNCTIONS = [
    "total price tax +",
    "stock held delivered +",
    "weight goods box +",
    "staff clerks porters +",
    "bill food drinks +",
    "change paid price -",
    "profit income costs -",
    "unsold stock sold -",
    "net gross tare -",
    "owed bill deposit -",
    "cost price count *",
    "area width depth *",
    "wage hours rate *",
    "bottles crates size *",
    "rent months monthly *",
    "loose eggs carton %",
    "spare seats row %",
    "coins cents note %",
    "offcut length piece %",
    "odd socks pack %",
]
SOURCE = "def {name}({a}, {b}):\n    return {a} {sign} {b}\n"
TEST = """import unittest

from shop.{name} import {name}


class Test(unittest.TestCase):
    def test_{name}(self):
        self.assertEqual({call}, {gives})
"""


def task(function: str, wrong: str, draw: random.Random) -> dict:
    name, a, b, right = function.split()
    pairs = [(draw.randint(21, 99), draw.randint(3, 9)) for _ in range(5)]
    tests = [{"call": f"{name}{pair}", "gives": repr(OPERATORS[right](*pair))} for pair in pairs]
    (x, y), path = pairs[0], f"shop/{name}.py"
    found = OPERATORS[wrong](x, y)
    files = {
        "shop/__init__.py": "",
        path: SOURCE.format(name=name, a=a, b=b, sign=wrong),
        "test_shop.py": TEST.format(name=name, **tests[0]),
    }
    return {
        "issue": f"In {path}, {name}({x}, {y}) gives {found}. It should be {x} {right} {y}.",
        "files": [{"path": path, "text": text} for path, text in files.items()],
        "module": f"shop.{name}",
        "tests": tests,  # the repository shows only the first
    }


def main() -> None:
    draw = random.Random(0)
    held_out = FUNCTIONS[::5]
    for split, own in (("test", held_out), ("train", [f for f in FUNCTIONS if f not in held_out])):
        rows = [task(f, wrong, draw) for f in own for wrong in OPERATORS if wrong != f[-1]]
        draw.shuffle(rows)
        (FOLDER / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main()
