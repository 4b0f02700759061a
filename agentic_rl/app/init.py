"""The `init` command: a small project that learns, for the user to make their own."""

import os
import shlex
from contextlib import ExitStack
from pathlib import Path

from agentic_rl.errors import UserError

_STARTER = Path(__file__).with_name("starter")
_FILES = {
    "agent.py": "the agent, and its reward",
    "train.jsonl": "the tasks to train on",
    "test.jsonl": "held-out tasks",
    "params.yaml": "the model and the settings",
}
_IGNORED = (".env", "runs/", "__pycache__/")  # keys, and episodes and checkpoints
_NEXT = {
    "agentic_rl check": "find mistakes, in seconds",
    "agentic_rl rollout": "see a few episodes",
    "agentic_rl": "train",
}


def init(folder: Path) -> None:
    if taken := [name for name in _FILES if os.path.lexists(folder / name)]:
        raise UserError(f"{folder} already has {', '.join(taken)}; nothing was written")
    try:
        _write_all_or_none(folder)
    except OSError as error:
        raise UserError(f"cannot write to {folder}: {error.strerror}") from error
    print(_guide(folder))


def _write_all_or_none(folder: Path) -> None:
    contents = {name: (_STARTER / name).read_bytes() for name in _FILES}
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as undo:
        for name, content in contents.items():
            with (folder / name).open("xb") as file:
                undo.callback((folder / name).unlink)
                file.write(content)
        _add_to_gitignore(folder / ".gitignore")
        undo.pop_all()


def _add_to_gitignore(file: Path) -> None:
    """A repository's own file keeps all that it has, and gains only the lines that it lacks."""
    with file.open("a+b") as opened:
        opened.seek(0)
        text = opened.read().decode(errors="replace")
        if lacking := [line for line in _IGNORED if line not in text.splitlines()]:
            start = "\n" if text and not text.endswith("\n") else ""
            opened.write((start + "".join(f"{line}\n" for line in lacking)).encode())


def _guide(folder: Path) -> str:
    flag = f"--config-path {shlex.quote(str(folder / 'params.yaml'))}"
    commands = {f"{command} {flag}": purpose for command, purpose in _NEXT.items()}
    width = max(map(len, commands))
    return "\n".join(
        [
            f"Wrote a project in {folder}:",
            *(f"  {name:<13}{purpose}" for name, purpose in _FILES.items()),
            f"  {'.gitignore':<13}keeps keys and runs out of git",
            "Next:",
            *(f"  {command:<{width}}  # {purpose}" for command, purpose in commands.items()),
        ]
    )
