"""Compares placements and staleness when tools are slow. Run it on an idle machine."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

HERE = Path(__file__).resolve().parent
JOB = [
    f"agent.path={HERE}/benchmarks/slow_tool_agent.py:solve",
    "data.eval=null",
    "run.eval_every=10",  # the default, as any other value would draw a warning
    "rollout.group_size=2",
    "rollout.max_new_tokens=8",
    "run.save_every=0",
]


def episodes_per_second(steps: int, *overrides: str) -> float:
    """Over all steps, so the asynchronous run pays for filling and draining its queue."""
    config = HERE.parent / "configs/quickstart.yaml"
    with tempfile.TemporaryDirectory() as run_dir:
        keys = [*JOB, f"run.dir={run_dir}", f"run.steps={steps}", *overrides]
        command = [sys.executable, "-m", "agentic_rl", "--config-path", str(config), *keys]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        rows = list(map(json.loads, Path(run_dir, "metrics.jsonl").read_bytes().splitlines()))
    return sum(row["episodes/total"] for row in rows) / sum(row["time/step"] for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--max-staleness", type=int, default=2)
    parser.add_argument("--placements", nargs="+", default=["colocated", "disaggregated", "hybrid"])
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    jobs = [("colocated", 0), *((name, args.max_staleness) for name in args.placements)]
    rates: dict[tuple[str, int], list[float]] = {job: [] for job in jobs}
    for name, staleness in jobs * args.repeats:  # in turns, as the machine's speed drifts
        keys = f"cluster.placement={name}", f"cluster.max_staleness={staleness}"
        rates[name, staleness].append(rate := episodes_per_second(args.steps, *keys))
        print(f"{name}, staleness {staleness}: {rate:.3f} episodes a second", flush=True)
    for (name, staleness), own in rates.items():
        ratio = median(own) / median(rates[jobs[0]])
        print(f"{name}, staleness {staleness}: a median of {median(own):.3f}, or {ratio:.2f}x")


if __name__ == "__main__":
    main()
