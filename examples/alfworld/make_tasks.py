"""Writes games/train.jsonl and games/test.jsonl, from generated games or from ALFWorld's."""

import argparse
import itertools
import json
from pathlib import Path

import textworld
from textworld.generator import compile_game, make_game

TASK_TYPES = (
    *("pick_and_place_simple", "look_at_obj_in_light", "pick_two_obj_and_place"),
    *(f"pick_{verb}_then_place_in_recep" for verb in ("clean", "heat", "cool")),
)


def generated(folder: Path, count: int) -> list[Path]:
    """One room and a goal of one command: as much as a very small model can manage.

    No two games are won by the same command, so a held-out game repeats no training game.
    """
    games: dict[str, Path] = {}
    seeds = itertools.count()
    while len(games) < count:
        options, seed = textworld.GameOptions(), next(seeds)
        options.seeds, options.nb_rooms, options.nb_objects, options.quest_length = seed, 1, 2, 1
        options.grammar.only_last_action = True
        options.path = str(folder / f"game_{seed}.z8")
        game = make_game(options)
        [command] = game.walkthrough
        if command not in games:
            games[command] = Path(compile_game(game, options))
    return list(games.values())


def alfworld(split: Path) -> list[Path]:
    """The games that ALFWorld itself plays: of its six types, and known to be solvable."""
    games = [
        game
        for game in sorted(split.glob("*/*/game.tw-pddl"))
        if (kind := game.parents[1].name).startswith(TASK_TYPES) and "Sliced" not in kind
        if json.loads(game.read_bytes()).get("solvable")
    ]
    if not games:
        raise SystemExit(f"{split} has no games; name the json_2.1.1 that alfworld-download makes")
    return games


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="`textworld`, or the path of ALFWorld's json_2.1.1")
    parser.add_argument("--games", type=int, default=90, help="to generate; a third are held out")
    parser.add_argument("--out", type=Path, default=Path(__file__).with_name("games"))
    flags = parser.parse_args()
    flags.out.mkdir(parents=True, exist_ok=True)
    if flags.source == "textworld":
        games = generated(flags.out, flags.games)
        splits = [[game for n, game in enumerate(games) if n % 3], games[::3]]
    else:
        splits = [alfworld(Path(flags.source, split)) for split in ("train", "valid_unseen")]
    for name, games in zip(("train", "test"), splits, strict=True):
        rows = (json.dumps({"game": str(game.resolve())}) + "\n" for game in games)
        (flags.out / f"{name}.jsonl").write_text("".join(rows))


if __name__ == "__main__":
    main()
