#!/usr/bin/env python3
"""Kills a tiny run's processes at seeded moments, and compares each run with an unbroken one."""

import argparse
import random
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

from tests.support.chaos import STEPS, Chaos, Kill, write_chaos_job
from tests.support.tiny import save_model

KILLS_PER_RUN = 5
MID_SAVE_SHARE = 0.3
LONGEST_DELAY_S = 0.6  # about a step


def schedule(rng: random.Random, victims: list[str], count: int) -> list[Kill]:
    """Steps apart, and not the last few, so that each kill finds the run at work."""
    steps = sorted(rng.sample(range(0, STEPS - 3, 2), count))
    return [
        Kill(
            victim=rng.choice(victims),
            after_step=step + rng.randrange(2),
            delay_s=None if rng.random() < MID_SAVE_SHARE else rng.uniform(0, LONGEST_DELAY_S),
            which=rng.randrange(8),
        )
        for step in steps
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--victims", default="driver,trainer,sampler,worker", help="or vLLM's engine"
    )
    parser.add_argument("--at-once", type=int, default=2, help="runs side by side")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    flags = parser.parse_args()
    rng, folder = random.Random(flags.seed), Path(tempfile.mkdtemp(prefix="chaos-"))
    counts = (min(KILLS_PER_RUN, left) for left in range(flags.kills, 0, -KILLS_PER_RUN))
    schedules = [schedule(rng, flags.victims.split(","), count) for count in counts]
    job = write_chaos_job(folder, save_model(folder / "model", "qwen3"))
    print(f"The runs and their logs are in {folder}", flush=True)

    def run(number: int, kills: list[Kill]) -> Chaos:
        return Chaos(job, folder / f"run{number}", *flags.overrides).run(kills)

    with ThreadPoolExecutor(flags.at_once) as pool:
        runs = pool.map(run, range(len(schedules) + 1), [[], *schedules])
        unbroken, mid_save = next(runs), 0
        for kills, broken in zip(schedules, runs, strict=True):
            broken.assert_equals(unbroken)
            mid_save += broken.kills_mid_save
            print(f"same after killing {', '.join(kill.victim for kill in kills)}", flush=True)
    victims = Counter(kill.victim for kills in schedules for kill in kills)
    print(f"All runs equal the unbroken one. Kills: {dict(victims)}; {mid_save} mid-save")


if __name__ == "__main__":
    main()
