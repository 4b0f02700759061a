"""An evaluation's record, for the console."""

from typing import Any

_FIGURE = "{mean:.3f}  (95%: {low:.3f} to {high:.3f}, over {tasks} tasks)"
_DIFFERENCE = "{mean:+.3f}  (95%: {low:+.3f} to {high:+.3f}, paired over {tasks} tasks)"


def describe_scores(record: dict[str, Any]) -> str:
    causes = ", ".join(f"{count} {cause}" for cause, count in record["failed"].items())
    library = f", with {file}" if (file := record["experience_file"]) else ""
    failed = f"failed, so counted as {record['miss_reward']:g}: {causes}"
    lines = [
        f"{record['data']}{library}: {record['tasks']} tasks, {record['episodes']} episodes, "
        f"{record['truncated']} truncated, {failed if causes else 'none failed'}"
    ]
    figures = {"reward": record["reward"]} | {f"pass@{k}": v for k, v in record["pass_at"].items()}
    lines += (f"  {name:<10}{_FIGURE.format(**value)}" for name, value in figures.items())
    if causes and record["graded_reward"] is not None:
        lines.append(f"  reward without the failed episodes: {record['graded_reward']:.3f}")
    lines += (f"  part {name}: {value:.3f}" for name, value in record["reward_parts"].items())
    if difference := record.get("difference"):
        doubt = ", which may be chance" * (difference["low"] <= 0 <= difference["high"])
        lines.append(f"The library changes the reward by {_DIFFERENCE.format(**difference)}{doubt}")
    return "\n".join(lines)
