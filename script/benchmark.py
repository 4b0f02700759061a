"""Times one GRPO step through the `agentic_rl` command, beside the same job on TRL.

Run it on an otherwise idle machine. TRL is installed into .venv-trl on first use.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import psutil
from benchmarks.workloads import MODEL, WORKLOADS, Workload, limit_seconds, sgemm_flops

from agentic_rl.config.paths import task_source
from agentic_rl.data.tasks import read_tasks
from agentic_rl.weights.hub import model_folder

HERE = Path(__file__).resolve().parent
TRL_REQUIREMENT = "trl==1.20.*"


@dataclass(frozen=True)
class Result:
    step_s: float
    peak_gb: float


def main() -> None:
    args = parse_arguments()
    rows = read_tasks(task_source(args.data))
    model = model_folder(MODEL)
    python = args.trl_python or install_trl()
    for name in args.workloads:
        with tempfile.TemporaryDirectory() as scratch:
            job = WORKLOADS[name].write_job(Path(scratch), model, rows, args.steps)
            compare(WORKLOADS[name], job, model, python, args.trl_micro_batches)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="openai/gsm8k:main:train", help="GSM8K's training rows")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--steps", type=int, default=4, help="the first is not counted")
    parser.add_argument("--trl-micro-batches", nargs="+", type=int, default=[2, 4, 8])
    parser.add_argument("--trl-python", type=Path, help="an interpreter that already has TRL")
    args = parser.parse_args()
    if args.steps < 2:
        parser.error("--steps must be at least 2")
    return args


def install_trl() -> Path:
    """With our versions of torch and transformers, so that only the frameworks differ."""
    python = HERE.parent / ".venv-trl/bin/python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
    same = [f"{name}=={version(name).partition('+')[0]}" for name in ("torch", "transformers")]
    subprocess.run([python, "-m", "pip", "install", "-q", *same, TRL_REQUIREMENT], check=True)
    return python


def compare(workload: Workload, job: Path, model: Path, python: Path, sizes: list[int]) -> None:
    run_dir = job.with_name("ours")
    rates = [sgemm_flops()]
    command = [sys.executable, "-m", "agentic_rl", "--config-path", job, f"run.dir={run_dir}"]
    ours = measure(command, run_dir)
    rates.append(sgemm_flops())
    rate = statistics.fmean(rates)
    limit = limit_seconds(run_dir, model, rate)
    print(f"{workload.name}: the limit is {limit:.1f} s a step, at {rate / 1e9:.0f} GFLOP/s")
    report("agentic_rl", ours, limit)
    theirs = []
    for size in sizes:
        run_dir = job.with_name(f"trl-{size}")
        command = [python, HERE / "benchmarks/trl_baseline.py", job, run_dir, str(size)]
        theirs.append(measure(command, run_dir))
        report(f"TRL, micro-batch {size}", theirs[-1], limit)
    best = min(result.step_s for result in theirs)
    print(f"  {best / ours.step_s:.2f}x the speed of TRL at its best", flush=True)


def measure(command: list[str | Path], run_dir: Path) -> Result:
    peak = most_resident = 0
    with tempfile.TemporaryFile("w+") as log:
        process = psutil.Popen(command, stdout=log, stderr=subprocess.STDOUT)
        while process.poll() is None:
            # Reading PSS walks page tables and stalls the job, so it waits for a new high in RSS.
            if (resident := tree_memory(process, "rss")) > 1.02 * most_resident:
                most_resident, peak = resident, max(peak, tree_memory(process, "pss"))
            time.sleep(1)
        if process.returncode:
            log.seek(0)
            sys.exit(f"{command} failed:\n{log.read()}")
    steps = (run_dir / "metrics.jsonl").read_text().splitlines()[1:]
    return Result(statistics.median(json.loads(step)["time/step"] for step in steps), peak / 1e9)


def tree_memory(root: psutil.Process, kind: str) -> int:
    """In the proportional set size, "pss", memory that processes share counts once."""
    total = 0
    for process in [root, *root.children(recursive=True)]:
        try:
            total += process.memory_full_info().pss if kind == "pss" else process.memory_info().rss
        except psutil.NoSuchProcess:
            continue  # it ended after it was listed
    return total


def report(name: str, result: Result, limit_s: float) -> None:
    print(
        f"  {name:<20} {result.step_s:6.1f} s a step  {limit_s / result.step_s:4.0%} of the limit"
        f"  {result.peak_gb:4.1f} GB at peak",
        flush=True,
    )


if __name__ == "__main__":
    main()
