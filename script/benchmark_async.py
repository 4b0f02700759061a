"""Compares synchronous and asynchronous training when tools are slow. Run it on an idle machine."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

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
    args = parser.parse_args()
    synchronous = episodes_per_second(args.steps)
    print(f"synchronous:  {synchronous:.2f} episodes a second", flush=True)
    asynchronous = episodes_per_second(
        args.steps, "cluster.placement=disaggregated", f"cluster.max_staleness={args.max_staleness}"
    )
    print(f"asynchronous: {asynchronous:.2f} episodes a second, {asynchronous / synchronous:.2f}x")


if __name__ == "__main__":
    main()
