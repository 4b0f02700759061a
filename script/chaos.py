#!/usr/bin/env python3
"""Injects seeded faults into a tiny run, and compares each run with an unbroken one."""

import argparse
import itertools
import random
import sys
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

from tests.support.chaos import Chaos, Fault, write_chaos_job
from tests.support.tiny import save_model

# Of every 100 faults. The first four replace one process; each of the others costs a whole start.
MIX = {
    ("kill", "worker"): 18,
    ("freeze", "worker"): 14,
    ("kill", "sampler"): 14,
    ("freeze", "sampler"): 14,
    ("kill", "trainer"): 8,
    ("freeze", "trainer"): 8,
    ("kill", "driver"): 8,
    ("damage", "driver"): 8,
    ("fill", "driver"): 8,
}
FAULTS_PER_RUN = 25
STEPS_PER_FAULT = 3
MID_SAVE_SHARE = 0.3
LONGEST_DELAY_S = 0.6  # about a step


def schedule(rng: random.Random, count: int, kinds: list[str], sampler: str) -> list[Fault]:
    """In the proportions of the mix, and with each of its entries before any comes twice."""
    places = [(n / share, entry) for entry, share in MIX.items() for n in range(share)]
    entries = [entry for _, entry in sorted(places) if entry[0] in kinds]
    faults = [
        Fault(
            kind,
            sampler if victim == "sampler" else victim,
            delay_s=None if rng.random() < MID_SAVE_SHARE else rng.uniform(0, LONGEST_DELAY_S),
            seed=rng.randrange(2**32),
        )
        for kind, victim in itertools.islice(itertools.cycle(entries), count)
    ]
    rng.shuffle(faults)
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=len(MIX))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--kinds", default="kill,freeze,damage,fill")
    parser.add_argument("--engine", action="store_true", help="strike vLLM's, not the sampler")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    flags = parser.parse_args()
    sampler, say = "engine" if flags.engine else "sampler", partial(print, flush=True)
    left = schedule(random.Random(flags.seed), flags.faults, flags.kinds.split(","), sampler)
    folder, numbers = Path(tempfile.mkdtemp(prefix="chaos-")), itertools.count(1)
    steps = STEPS_PER_FAULT * min(flags.faults, FAULTS_PER_RUN) + 6
    job = write_chaos_job(folder, save_model(folder / "model", "qwen3"), steps)
    say(f"The runs and their logs are in {folder}")
    unbroken = Chaos(job, folder / "unbroken", *flags.overrides).run([])
    say(f"The unbroken run has done its {steps} steps")
    names = (f"{f.kind} {f.victim}" if f.kind in ("kill", "freeze") else f.kind for f in left)
    tally = dict(Counter(sorted(names)))
    for number in itertools.count(1):
        if not left:
            break
        # A fault that comes too late for one run goes to the next.
        broken = Chaos(job, folder / f"run{number}", *flags.overrides)
        broken.run(left, lambda line: say(f"fault {next(numbers)}/{flags.faults}, {line}"))
        broken.assert_equals(unbroken)
        left = left[len(broken.injected) :]
        say(f"run {number} equals the unbroken one after {len(broken.injected)} faults")
    say(f"All {flags.faults} faults ended with the unbroken run's weights: {tally}")


if __name__ == "__main__":
    main()
