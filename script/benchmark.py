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
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from benchmarks.measuring import Result, measure, train
from benchmarks.workloads import AGENTS, MODEL, WORKLOADS, Workload, limit_seconds, sgemm_flops

from agentic_rl.config.paths import task_source
from agentic_rl.data.tasks import read_tasks
from agentic_rl.weights.hub import model_folder

HERE = Path(__file__).resolve().parent
TRL_REQUIREMENT = "trl==1.20.*"


def main() -> None:
    args = parse_arguments()
    rows = read_tasks(task_source(args.data))
    model = model_folder(MODEL)
    for workload in (WORKLOADS[name] for name in args.workloads):
        if args.trl_micro_batches:
            workload = replace(workload, trl_micro_batches=tuple(args.trl_micro_batches))
        with tempfile.TemporaryDirectory() as scratch:
            job = workload.write_job(Path(scratch), model, rows, args.steps)
            if workload.turns > 1:
                compare_with_no_sharing(workload, job)
                continue
            ours, limit = run_ours(workload, job, model)
            if not args.without_trl:
                compare_with_trl(workload, ours, limit, job, args.trl_python or install_trl())
    if "zero-shot" in args.workloads:
        with tempfile.TemporaryDirectory() as scratch:
            job = WORKLOADS["zero-shot"].write_job(Path(scratch), model, rows, steps=0)
            print(f"From the command to its first token: {start_up_seconds(job):.1f} s")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default="openai/gsm8k:main:train", help="GSM8K's training rows")
    parser.add_argument("--workloads", nargs="*", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--steps", type=int, default=3, help="that count, after any warm-up")
    parser.add_argument("--without-trl", action="store_true")
    parser.add_argument("--trl-micro-batches", nargs="+", type=int, help="to try")
    parser.add_argument("--trl-python", type=Path, help="an interpreter that already has TRL")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    return args


def install_trl() -> Path:
    """With our versions of torch and transformers, so that only the frameworks differ."""
    python = HERE.parent / ".venv-trl/bin/python"
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", python.parents[1]], check=True)
    same = [f"{name}=={version(name).partition('+')[0]}" for name in ("torch", "transformers")]
    subprocess.run([python, "-m", "pip", "install", "-q", *same, TRL_REQUIREMENT], check=True)
    return python


def run_ours(workload: Workload, job: Path, model: Path) -> tuple[Result, float]:
    rates = [sgemm_flops()]
    ours = train(job, run_dir := job.with_name("ours"), warm_up_steps=workload.warm_up_steps)
    rate = statistics.fmean([*rates, sgemm_flops()])
    limit = limit_seconds(run_dir, model, rate, workload.warm_up_steps)
    print(f"{workload.name}: the limit is {limit:.1f} s a step, at {rate / 1e9:.0f} GFLOP/s")
    report("agentic_rl", ours, limit)
    sampling, training = (ours.median(f"time/{role}_busy") for role in ("sampler", "trainer"))
    print(f"    sampling {sampling:.1f} s, training {training:.1f} s, all else {ours.overhead:.1%}")
    print(f"    the trainer computed {ours.median('tokens/computed'):.0f} tokens")
    return ours, limit


def compare_with_trl(
    workload: Workload, ours: Result, limit: float, job: Path, python: Path
) -> None:
    theirs = []
    for size in workload.trl_micro_batches:
        run_dir = job.with_name(f"trl-{size}")
        command = [python, HERE / "benchmarks/trl_baseline.py", job, run_dir, str(size)]
        theirs.append(measure(command, run_dir, workload.warm_up_steps))
        report(f"TRL, micro-batch {size}", theirs[-1], limit)
    best = min(result.step_s for result in theirs)
    print(f"  {best / ours.step_s:.2f}x the speed of TRL at its best", flush=True)


def compare_with_no_sharing(workload: Workload, job: Path) -> None:
    shared = train(job, job.with_name("shared"), warm_up_steps=workload.warm_up_steps)
    off = ("rollout.share_prefixes=false", "trainer.share_prefixes=false")
    unshared = train(job, job.with_name("unshared"), *off, warm_up_steps=workload.warm_up_steps)
    print(
        f"{workload.name}: {shared.step_s:.1f} s a step ({shared.spread}), and "
        f"{unshared.step_s:.1f} s ({unshared.spread}) with no sharing: "
        f"{unshared.step_s / shared.step_s:.2f}x"
    )
    for key in ("time/rollout", "time/train"):
        print(f"  {key}: {shared.median(key):.1f} s and {unshared.median(key):.1f} s")
    computed = (f"{result.median('tokens/computed'):.0f}" for result in (shared, unshared))
    print(f"  tokens/computed: {' and '.join(computed)}")
    print(f"  at peak: {shared.peak_gb:.1f} GB and {unshared.peak_gb:.1f} GB", flush=True)


def start_up_seconds(job: Path) -> float:
    times = []
    for run_dir in (job.with_name(f"start-{number}") for number in range(3)):
        started, agent = time.time(), f"agent.path={AGENTS}:tell_the_time"
        train(job, run_dir, agent, "rollout.tasks_per_step=1")
        lines = (run_dir / "episodes/step_000001.jsonl").read_bytes().splitlines()
        times.append(min(json.loads(line)["reward"] for line in lines) - started)
    return statistics.median(times)


def report(name: str, result: Result, limit_s: float) -> None:
    print(
        f"  {name:<20} {result.step_s:6.1f} s a step ({result.spread})"
        f"  {limit_s / result.step_s:4.0%} of the limit  {result.peak_gb:4.1f} GB at peak",
        flush=True,
    )


if __name__ == "__main__":
    main()
