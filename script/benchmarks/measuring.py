"""Running a training command, and taking its steps' times and its memory."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil


@dataclass(frozen=True)
class Result:
    steps: list[dict[str, float]]  # without those that warm caches up
    peak_gb: float

    def median(self, key: str) -> float:
        return statistics.median(step[key] for step in self.steps)

    @property
    def step_s(self) -> float:
        return self.median("time/step")

    @property
    def spread(self) -> str:
        seconds = [step["time/step"] for step in self.steps]
        return f"{min(seconds):.1f} to {max(seconds):.1f}"

    @property
    def overhead(self) -> float:
        """The share of a step in which neither sampler nor trainer had work."""
        return statistics.median(
            1 - (step["time/sampler_busy"] + step["time/trainer_busy"]) / step["time/step"]
            for step in self.steps
        )


def train(job: Path, run_dir: Path, *overrides: str, warm_up_steps: int = 1) -> Result:
    words = ["--config-path", job, f"run.dir={run_dir}", *overrides]
    return measure([sys.executable, "-m", "agentic_rl", *words], run_dir, warm_up_steps)


def measure(command: list[str | Path], run_dir: Path, warm_up_steps: int) -> Result:
    peak = most_resident = 0
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT)
        while process.poll() is None:
            # Reading PSS walks page tables and stalls the job, so it waits for a new high in RSS.
            if (resident := _tree_memory(process, "rss")) > 1.02 * most_resident:
                most_resident, peak = resident, max(peak, _tree_memory(process, "pss"))
            time.sleep(1)
        if process.returncode:
            log.seek(0)
            sys.exit(f"{command} failed:\n{log.read()}")
    steps = (run_dir / "metrics.jsonl").read_text().splitlines()[warm_up_steps:]
    return Result(list(map(json.loads, steps)), peak / 1e9)


def _tree_memory(root: psutil.Process, kind: str) -> int:
    """In the proportional set size, "pss", memory that processes share counts once."""
    total = 0
    for process in [root, *root.children(recursive=True)]:
        try:
            total += process.memory_full_info().pss if kind == "pss" else process.memory_info().rss
        except psutil.NoSuchProcess:
            continue  # it ended after it was listed
    return total
