#!/usr/bin/env python3
"""Runs a job on the CPU, and prints its peak memory beside `agentic_rl check`'s estimate.

The estimate is for episodes that fill the context, so set rollout.max_context_tokens to about
their real length. It covers a whole process, where the dry run's own tests cover only tensors.

Usage: script/measure_memory.py CONFIG [key=value ...]
"""

import re
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

import psutil

COMMAND = [sys.executable, "-m", "agentic_rl"]
ACTORS = {"trainer": "TrainerActor", "sampler": "SamplerActor"}


def estimated(job: list[str]) -> dict[str, float]:
    output = subprocess.check_output([*COMMAND, "check", *job], text=True)
    rows = re.findall(r"^(?:train|sync|rollout|save) +([\d.]+) +([\d.]+)", output, re.MULTILINE)
    return {role: max(float(row[column]) for row in rows) for column, role in enumerate(ACTORS)}


def measured(job: list[str]) -> dict[str, float]:
    """The kernel's own high-water mark, so no peak falls between two looks."""
    peaks: dict[str, float] = defaultdict(float)
    with psutil.Popen([*COMMAND, *job], stdout=subprocess.DEVNULL) as driver:
        while driver.poll() is None:
            with suppress(psutil.Error, OSError):
                for child in driver.children(recursive=True):
                    status = Path(f"/proc/{child.pid}/status").read_text()
                    title, peak = " ".join(child.cmdline()), re.search(r"VmHWM:\s*(\d+)", status)
                    for role in (role for role in ACTORS if peak and ACTORS[role] in title):
                        peaks[role] = max(peaks[role], int(peak[1]) / 2**20)
            time.sleep(0.5)
    if driver.returncode:
        sys.exit("the job failed")
    return peaks


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        job = ["--config-path", *sys.argv[1:], "cluster.device=cpu", f"run.dir={folder}"]
        estimates, peaks = estimated(job), measured(job)
    for role, estimate in estimates.items():
        error = estimate / peaks[role] - 1
        print(f"{role}: estimated {estimate:.1f} GiB, measured {peaks[role]:.2f} ({error:+.0%})")


if __name__ == "__main__":
    main()
