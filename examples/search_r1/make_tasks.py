"""Writes a corpus about made-up ships, and questions that only a search can answer."""

import itertools
import json
import random
from pathlib import Path

COLOURS = ["Red", "Blue", "Green", "Grey", "White", "Black", "Golden", "Silver"]
ANIMALS = ["Fox", "Heron", "Otter", "Lion", "Swan", "Wolf", "Crane", "Bear", "Hawk", "Seal"]
CARGOES = ["tea", "wool", "salt", "timber", "coal", "rice", "copper", "cotton", "wine", "glass"]
PORTS = ["Oslo", "Lima", "Dakar", "Naples", "Boston", "Sydney", "Lisbon", "Manila"]
HELD_OUT_SHIPS = 20

rng = random.Random(0)
ships = [" ".join(words) for words in itertools.product(COLOURS, ANIMALS)]
rng.shuffle(ships)
files: dict[str, list[dict]] = {"corpus": [], "train": [], "test": []}
for number, ship in enumerate(ships):
    cargo, port = rng.choice(CARGOES), rng.choice(PORTS)
    files["corpus"].append({"text": f"The ship {ship} carries {cargo} to {port}."})
    files["test" if number < HELD_OUT_SHIPS else "train"] += [
        {"question": f"What does the ship {ship} carry?", "golden_answers": [cargo]},
        {"question": f"Where does the ship {ship} go?", "golden_answers": [port]},
    ]
for name, rows in files.items():
    lines = "".join(json.dumps(row) + "\n" for row in rows)
    Path(__file__).with_name(f"{name}.jsonl").write_text(lines)
