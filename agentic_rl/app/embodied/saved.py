"""Finding an embodied run's saved policy, and `agentic_rl export` for it."""

import shutil
from argparse import Namespace
from pathlib import Path

from agentic_rl.core.episode import POLICY
from agentic_rl.embodied.controller import DESCRIPTION_FILE, WEIGHTS_FILE
from agentic_rl.errors import UserError
from agentic_rl.loop.best import BEST_FOLDER
from agentic_rl.loop.checkpoints import checkpoints_in, is_checkpoint, verified_state
from agentic_rl.runtime.files import filling, writing


def find_policy(folder: Path, step: int | str | None = None) -> Path:
    """Returns the policy's own folder, given that, a checkpoint, or a run and one of its steps."""
    saved = checkpoints_in(folder)
    if step == "best":
        folder = folder / BEST_FOLDER
    elif isinstance(step, int):
        if step not in saved:
            kept = ", ".join(map(str, saved)) or "none"
            raise UserError(f"{folder} has no checkpoint of step {step}; it has {kept}")
        folder = saved[step]
    elif saved:
        folder = saved[max(saved)]
    if is_checkpoint(folder):
        verified_state(folder, f"{POLICY}/{WEIGHTS_FILE}")
    for own in (folder, folder / POLICY, folder / "export"):
        if (own / DESCRIPTION_FILE).exists():
            return own
    raise UserError(f"{folder} holds no embodied policy")


def export(flags: Namespace) -> None:
    source = find_policy(flags.run.resolve(), flags.step)
    with writing(flags.output):
        try:
            with filling(flags.output) as scratch:
                for name in (DESCRIPTION_FILE, WEIGHTS_FILE):
                    shutil.copyfile(source / name, scratch / name)
        except FileExistsError:
            raise UserError(f"--output: {flags.output} is not an empty folder") from None
    print(f"The policy of {source} is in {flags.output}")
