"""The closing lines of a training command: its scores, its best model and its files."""

from agentic_rl.app.run_dir import last_step, open_best
from agentic_rl.app.saved_config import AnyConfig
from agentic_rl.core.rewards import describe_reward
from agentic_rl.loop.records import Records
from agentic_rl.report.run_files import REPORT_FILE
from agentic_rl.runtime.run_record import HELD_OUT_SCORE, TRAINING_SCORE, read_record


def print_outcome(config: AnyConfig, result: str) -> None:
    report = config.run.dir / REPORT_FILE
    where = f"The report is {report}\n" if report.exists() else ""
    print(f"{before_and_after(config)}{_about_the_best(config)}{where}{result}")


def before_and_after(config: AnyConfig) -> str:
    """The closing lines on the run's score, if it has one. They span no change in the scoring."""
    key, label = (HELD_OUT_SCORE, "Held-out") if config.evaluates else (TRAINING_SCORE, "Training")
    since = read_record(config.run.dir).comparable_from(key)
    scored = [row for row in Records(config.run.dir).metrics() if key in row]
    rows = [row for row in scored if row["step"] >= since] or scored[-1:]
    if not rows:
        return ""
    first, last = (describe_reward(row, key) for row in (rows[0], rows[-1]))
    if not since and rows[0]["step"] == (0 if config.evaluates else 1):
        return f"{label} reward: {first} before, {last} after\n"
    earlier = f"{first} at step {rows[0]['step']}, " if len(rows) > 1 else ""
    line = f"{label} reward: {earlier}{last} at step {rows[-1]['step']}\n"
    if scored[0]["step"] < since:
        line += f"Scores before step {since} were measured in another way; run.json says how\n"
    return line


def _about_the_best(config: AnyConfig) -> str:
    """The closing lines on an early stop, and on a model that is better than the last."""
    run, best = config.run, open_best(config)
    rows = [row for row in Records(run.dir).metrics() if HELD_OUT_SCORE in row]
    if not best or not rows or not (kept := best.kept):
        return ""
    lines = ""
    if (last := last_step(config)) < run.steps:
        lines += (
            f"Stopped at step {last}, as {run.patience} evaluation(s) brought no better "
            f"{kept.metric}; raise run.patience to go on\n"
        )
    if best.beats(rows[-1]):
        lines += (
            f"The best model is not the last: step {kept.step} had {kept.metric.lstrip('-')} "
            f"{kept.value:.3f}, and is in {best.folder}\n"
        )
    return lines
