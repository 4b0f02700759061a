#!/usr/bin/env python3
"""Trains a tiny model for many steps, and shows whether memory and step time stay flat."""

import argparse
import re
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path
from statistics import median

import psutil

sys.path.append(str(Path(__file__).parents[1]))

from tests.support.jobs import command, read_lines, write_job
from tests.support.tiny import save_model

ROLES = {"trainer": "TrainerActor", "sampler": "SamplerActor", "worker": "RolloutWorker"}
LOOKS = 10


def memory_mib(driver: psutil.Process) -> Counter[str]:
    sizes = Counter({"driver": driver.memory_info().rss >> 20})
    for child in driver.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            title = " ".join(child.cmdline())
            role = next((role for role, name in ROLES.items() if name in title), "others")
            sizes[role] += child.memory_info().rss >> 20
    return sizes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    flags = parser.parse_args()
    every, columns = flags.steps // LOOKS, ["driver", *ROLES, "others"]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        job = write_job(
            folder,
            save_model(folder / "model", "qwen3"),
            algorithm={"entropy_coef": 0.01},  # so that every step has a backward pass
            rollout={"min_new_tokens": 6},  # and equally many tokens
            trainer={"lr": 1e-4},
            run={"steps": flags.steps},
        )
        print(f"{'step':>8}{'median s':>10}" + "".join(f"{name:>9}" for name in columns), "(MiB)")
        run = psutil.Popen(command(job, *flags.overrides), stdout=subprocess.PIPE, text=True)
        for line in run.stdout:
            step = int(found[1]) if (found := re.match(r"step (\d+)/", line)) else 0
            if step and step % every == 0:
                sizes, rows = memory_mib(run), read_lines(folder / "run/metrics.jsonl")
                seconds = median(row["time/step"] for row in rows[step - every + 1 : step + 1])
                cells = "".join(f"{sizes[name]:>9}" for name in columns)
                print(f"{step:>8}{seconds:>10.3f}{cells}", flush=True)
        sys.exit(run.wait())


if __name__ == "__main__":
    main()
