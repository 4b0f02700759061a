"""An experience library's files. Step N starts from, and works in, the folder `step_{N-1}`."""

import json
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from agentic_rl.core.library import Lessons
from agentic_rl.errors import UserError
from agentic_rl.runtime.encoding import find_encoding
from agentic_rl.runtime.files import write_json, write_lines
from agentic_rl.runtime.log import logger

LIBRARY_FILE = "experiences.json"


@dataclass
class LibraryFolder:
    run_dir: Path
    lessons: Lessons

    def finish_step(self, step: int, lessons: Lessons, workings: dict[str, Any]) -> None:
        for name, value in (workings | {LIBRARY_FILE: self.lessons}).items():
            write = write_lines if name.endswith(".jsonl") else write_json
            write(self.run_dir / f"step_{step - 1}" / name, value)
        write_json(self.run_dir / f"step_{step}" / LIBRARY_FILE, lessons)
        self.lessons = lessons

    async def save(self, folder: Path) -> None:
        write_json(folder / LIBRARY_FILE, self.lessons)

    async def load(self, folder: Path) -> None:
        """From the step's own file if it is there, as that is the one that a user would edit."""
        own = self.run_dir / f"step_{int(folder.parent.name.removeprefix('step_'))}" / LIBRARY_FILE
        is_blank = own.exists() and not own.read_bytes().strip(b"\0")  # as a power cut leaves it
        if is_blank:
            logger.warning(f"{own} is blank, so the library is restored from the checkpoint")
        is_sound = own.exists() and not is_blank
        self.lessons = read_library(own if is_sound else folder / LIBRARY_FILE)
        if not is_sound:
            write_json(own, self.lessons)


def library_file(path: Path) -> Path:
    """The file itself, the one in a folder, or a run's newest."""
    if not path.is_dir():
        return path
    steps = (
        f for f in path.glob(f"step_*/{LIBRARY_FILE}") if re.fullmatch(r"step_\d+", f.parent.name)
    )
    newest = max(steps, key=lambda file: int(file.parent.name[5:]), default=None)
    return newest or path / LIBRARY_FILE


def read_library(path: Path) -> Lessons:
    file = library_file(path)
    try:
        text = file.read_text(find_encoding(file, "save it as UTF-8"))
        lessons = json.loads(text, object_pairs_hook=_without_repeats)
    except OSError as error:
        raise UserError(f"cannot read the library {file}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise UserError(f"{file} is not a library: {error}") from error
    if not isinstance(lessons, dict):
        raise UserError(f'{file} must be an object of lessons by id, such as {{"G0": "..."}}')
    for id, lesson in lessons.items():
        if not isinstance(lesson, str) or not lesson.strip():
            raise UserError(f"{file}: the lesson {id} must be text, not {lesson!r:.60}")
    return lessons


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if repeated := [id for id, count in Counter(id for id, _ in pairs).items() if count > 1]:
        raise ValueError(f"the id {repeated[0]} is used twice")
    return dict(pairs)
