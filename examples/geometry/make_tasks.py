"""Writes train.jsonl and test.jsonl: polygons for the agent to draw."""

import json
import random
from pathlib import Path

SIDES = (3, 4, 5, 6)


def main() -> None:
    rng = random.Random(0)
    for name, size in {"train.jsonl": 48, "test.jsonl": 16}.items():
        lines = []
        for number in range(size):
            sides, choices = SIDES[number % 4], rng.sample(SIDES, 4)
            task = {"sides": sides, "radius": rng.randrange(70, 120), "turn": rng.randrange(360)}
            task |= {"colour": rng.choice(["red", "blue", "green"]), "choices": choices}
            lines.append(json.dumps(task | {"label": choices.index(sides)}) + "\n")
        Path(__file__).with_name(name).write_text("".join(lines))


if __name__ == "__main__":
    main()
