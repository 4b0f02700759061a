"""Runs the task's program in a folder of its own. It earns 1 if every command ran there."""

from pathlib import Path
from tempfile import TemporaryDirectory

from agentic_rl import Chat, run_command


async def solve(task: dict, chat: Chat) -> float:
    with TemporaryDirectory(dir=Path.home()) as home, TemporaryDirectory() as work:
        command = [word.replace("{url}", chat.base_url) for word in task["command"]]
        output = await run_command(chat, command, cwd=work, env={"HOME": home, **task["env"]})
        steps = Path(work, "steps.txt").read_text().split()
    return float(steps == task["steps"] and task["last_words"] in output)
