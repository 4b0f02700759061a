"""Saving a run's state between steps, and finding it again."""

import json
import re
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from agentic_rl.core.errors import UserError
from agentic_rl.core.model import Learners
from agentic_rl.loop.files import remove, replacing

FORMAT_VERSION = 1


@dataclass(frozen=True)
class RunState:
    step: int
    groups_taken: Any  # the feed's position
    algorithm: dict[str, Any]
    tasks: int | None = None  # in the data that `groups_taken` is a position in


class Checkpoints:
    def __init__(self, run_dir: Path, keep: int) -> None:
        self._root = run_dir / "checkpoints"
        self._keep = keep

    def latest(self) -> RunState | None:
        if not (folders := self._folders()):
            return None
        return _read_state(folders[-1])

    async def save(self, state: RunState, roles: Learners) -> None:
        for leftover in self._root.glob(".step_*"):  # of a run that was killed as it saved
            remove(leftover)
        with replacing(self._folder(state.step)) as scratch:
            for role, model in roles.trainable().items():
                await model.save(scratch / role)
            record = {"format_version": FORMAT_VERSION, **asdict(state)}
            (scratch / "state.json").write_text(json.dumps(record, indent=2, default=str))
        for folder in self._folders()[: -self._keep]:
            # Renamed first, so that half a checkpoint never passes for one.
            remove(folder.rename(folder.with_name(f".{folder.name}.old")))

    async def load(self, state: RunState, roles: Learners) -> None:
        for role, model in roles.trainable().items():
            await model.load(self._folder(state.step) / role)

    def _folder(self, step: int) -> Path:
        return self._root / f"step_{step:06d}"

    def _folders(self) -> list[Path]:
        found = (p for p in self._root.glob("step_*") if re.fullmatch(r"step_\d+", p.name))
        return sorted(found, key=lambda folder: int(folder.name.removeprefix("step_")))


def policy_weights(folder: Path) -> Path:
    """Of a checkpoint, or of a run's newest."""
    checkpoint = [folder, *Checkpoints(folder, keep=1)._folders()][-1]
    if not (checkpoint / "state.json").is_file():
        raise UserError(
            f"{folder} is not a checkpoint, nor a run that has one; a model folder such as "
            "export/ goes in model.path"
        )
    _read_state(checkpoint)
    if (checkpoint / "policy/adapters").exists():
        raise UserError(
            f"{checkpoint} holds only LoRA's adapters; put the run's export/ in model.path"
        )
    return checkpoint / "policy/weights"


def _read_state(folder: Path) -> RunState:
    file = folder / "state.json"
    try:
        state = json.loads(file.read_bytes())
        if (version := state.pop("format_version")) != FORMAT_VERSION:
            raise UserError(
                f"{file} has format {version}, and this agentic_rl reads format "
                f"{FORMAT_VERSION}; upgrade it to resume"
            )
        return RunState(**state)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise UserError(
            f"{file} is damaged ({error!r}); move its folder away to resume from an older one"
        ) from error
