#!/usr/bin/env python3
"""Runs each config in configs/methods/ on the CPU, and writes a table and a plot of the results.

A run that has finished is not repeated.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from matplotlib.figure import Figure
from plot_curve import Rows, draw_rewards

from agentic_rl.loop.records import Records

CONFIGS = Path(__file__).resolve().parents[1] / "configs"
METHODS = sorted({file.stem for file in CONFIGS.glob("methods/*.yaml")} - {"base"})
COLUMNS = 5


def train(config: Path, folder: Path, *overrides: str) -> Rows:
    if not (folder / "export").exists():
        words = [f"run.dir={folder}", "run.save_every=0", "cluster.device=cpu", *overrides]
        command = [sys.executable, "-m", "agentic_rl", "--config-path", config, *words]
        subprocess.run(command, check=True)
    return Records(folder).metrics()


def run_method(name: str, out: Path) -> Rows:
    overrides = []
    if name.endswith("opd"):
        train(CONFIGS / "quickstart.yaml", out / "teacher")
        overrides = [f"distillation.teachers.calculator={out / 'teacher/export'}"]
    return train(CONFIGS / f"methods/{name}.yaml", out / name, *overrides)


def table(runs: dict[str, Rows]) -> str:
    lines = ["| Config | Before | After | Largest log-prob gap |", "|---|---|---|---|"]
    for name, rows in runs.items():
        gaps = [row["logprob_gap/max"] for row in rows if "logprob_gap/max" in row]
        scores = " | ".join(f"{row['eval/reward']:.3f}" for row in (rows[0], rows[-1]))
        lines.append(
            f"| `{name}` | {scores} | {f'{max(gaps):.0e}' if gaps else 'Nothing sampled'} |"
        )
    return "\n".join(lines) + "\n"


def plot(runs: dict[str, Rows]) -> Figure:
    height = -(-len(runs) // COLUMNS)
    figure = Figure((2.2 * COLUMNS, 1.8 * height + 0.4), layout="constrained")
    panels = figure.subplots(height, COLUMNS, sharey=True, squeeze=False).flatten()
    for panel, (name, rows) in zip(panels, runs.items(), strict=False):
        draw_rewards(panel, rows)
        panel.set(title=name, ylim=(-0.05, 1.05))
    for panel in panels[len(runs) :]:
        panel.remove()
    figure.supxlabel("Step. The line is the training reward, and the dots the held-out one.")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", default=METHODS, help="by default, all")
    parser.add_argument("--out", type=Path, default=Path("runs/methods"))
    flags = parser.parse_args()
    runs = {name: run_method(name, flags.out.resolve()) for name in flags.methods}
    (flags.out / "methods.md").write_text(table(runs))
    plot(runs).savefig(flags.out / "methods.png", dpi=80)
    print(f"{table(runs)}\nThe table and the plot are in {flags.out}")


if __name__ == "__main__":
    main()
