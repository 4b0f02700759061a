#!/usr/bin/env python3
"""Draws the training and held-out reward of finished runs, as in the README."""

import argparse
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from agentic_rl.loop.records import Records

README_CURVE = Path(__file__).resolve().parents[1] / "docs/learning-curve.svg"
CURVES = {"reward/mean": ("Training", "C0-"), "eval/reward": ("Held-out", "C1o")}
Rows = list[dict[str, float]]


def draw_rewards(panel: Axes, rows: Rows, alpha: float = 1.0) -> None:
    for key, (label, style) in CURVES.items():
        shown = [row for row in rows if key in row]
        steps, rewards = ([row[name] for row in shown] for name in ("step", key))
        panel.plot(steps, rewards, style, label=label, alpha=alpha)


def plot(runs: list[Rows], title: str) -> Figure:
    figure = Figure((6, 2.6), layout="constrained")
    panel = figure.subplots()
    for rows in runs:
        draw_rewards(panel, rows, alpha=1 if len(runs) == 1 else 0.7)
    count = f"{len(runs)} runs" if len(runs) > 1 else None
    panel.legend(handles=panel.lines[: len(CURVES)], title=count, loc="lower right", frameon=False)
    panel.set(title=title, xlabel="Step", ylabel="Reward")
    panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    panel.spines[["top", "right"]].set_visible(False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN_DIR")
    parser.add_argument("--title", default="")
    parser.add_argument("--out", type=Path, default=README_CURVE, metavar="SVG")
    flags = parser.parse_args()
    runs = [Records(folder).metrics() for folder in flags.runs]
    if not all(runs):
        parser.error(f"{flags.runs[runs.index([])]} has no metrics")
    # With fixed ids and no date, the same runs give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "", "svg.fonttype": "none"}):
        plot(runs, flags.title).savefig(flags.out, format="svg", metadata={"Date": None})
    print(f"The curve is {flags.out}")


if __name__ == "__main__":
    main()
