"""Writes train.jsonl and test.jsonl: polygons for the agent to draw."""

import json
import random
from pathlib import Path

SHAPES = {3: "triangle", 4: "square", 6: "hexagon", 60: "circle"}  # by their sides


def main() -> None:
    rng = random.Random(0)
    for name, size in {"train.jsonl": 48, "test.jsonl": 16}.items():
        lines = []
        for number in range(size):
            sides, choices = list(SHAPES)[number % 4], rng.sample(list(SHAPES.values()), 4)
            task = {"sides": sides, "radius": rng.randrange(70, 120), "turn": rng.randrange(360)}
            task |= {"colour": rng.choice(["red", "blue", "green"]), "choices": choices}
            lines.append(json.dumps(task | {"label": choices.index(SHAPES[sides])}) + "\n")
        Path(__file__).with_name(name).write_text("".join(lines))


if __name__ == "__main__":
    main()
