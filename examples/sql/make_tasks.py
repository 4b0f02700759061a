#!/usr/bin/env python3
"""Writes a database of made-up ships, and questions about it with their queries."""

import itertools
import json
import random
from pathlib import Path

FOLDER = Path(__file__).parent
PORTS = ["Oslo", "Lisbon", "Genoa", "Riga", "Cork", "Malmo", "Split", "Ghent"]
NAMES = [
    "".join(p)
    for p in itertools.product(
        ["Sea", "Sun", "Star", "Wind", "Moon"],
        ["bird", "light", "song", "wolf", "rose", "drift", "fire", "dance"],
    )
]
LOOKUPS = {
    "In which year was {} built?": "SELECT built FROM ships WHERE name = '{}';",
    "How large is the crew of {}?": "SELECT crew FROM ships WHERE name = '{}';",
    "Which port is {} from?": "SELECT port FROM ships WHERE name = '{}';",
}
BY_PORT = {
    "How many ships are from {}?": "SELECT COUNT(*) FROM ships WHERE port = '{}';",
    "What is the largest crew in {}?": "SELECT MAX(crew) FROM ships WHERE port = '{}';",
}
BY_YEAR = {
    "How many ships were built after {}?": "SELECT COUNT(*) FROM ships WHERE built > {};",
    "Which ships were built before {}?": "SELECT name FROM ships WHERE built < {};",
}


def tasks(templates: dict[str, str], values: list) -> list[dict]:
    return [
        {"question": question.format(value), "sql": sql.format(value)}
        for question, sql in templates.items()
        for value in values
    ]


def main() -> None:
    draw = random.Random(0)
    ships = [(n, draw.choice(PORTS), draw.randint(1950, 2020), draw.randint(5, 90)) for n in NAMES]
    (FOLDER / "ships.sql").write_text(
        "CREATE TABLE ships (name TEXT, port TEXT, built INTEGER, crew INTEGER);\n"
        + "".join(f"INSERT INTO ships VALUES {ship};\n" for ship in ships)
    )
    sets = {
        "lookups": tasks(LOOKUPS, NAMES),
        "filters": tasks(BY_PORT, PORTS) + tasks(BY_YEAR, list(range(1960, 2015, 2))),
    }
    for name, rows in sets.items():
        draw.shuffle(rows)
        for split, own in (("test", rows[:20]), ("train", rows[20:])):
            (FOLDER / split).mkdir(exist_ok=True)
            lines = "".join(json.dumps(row) + "\n" for row in own)
            (FOLDER / split / f"{name}.jsonl").write_text(lines)


if __name__ == "__main__":
    main()
