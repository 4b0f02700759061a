"""`agentic_rl export`: a run's checkpoint, or its best model, as a Hugging Face folder."""

from argparse import Namespace

from agentic_rl.app.convert import new_folder
from agentic_rl.app.saved_model import SavedModel
from agentic_rl.errors import UserError
from agentic_rl.loop.best import BEST_FOLDER


def export(flags: Namespace) -> None:
    run_dir, step = flags.run.resolve(), flags.step
    if not run_dir.is_dir():
        raise UserError(f"{run_dir} is not a folder")
    if isinstance(step, int):
        saved: SavedModel | None = SavedModel.of_step(run_dir, step)
    else:
        saved = SavedModel.find(run_dir / BEST_FOLDER if step else run_dir)
    if not saved:
        no_best = "has no best model; that needs data.eval and run.keep_best"
        raise UserError(f"{run_dir} {no_best if step else 'is no checkpoint, nor a run with one'}")
    saved = saved.of_model(flags.role_model)
    with new_folder("--output", flags.output) as scratch:
        saved.write(scratch)
    print(f"The model of {saved}, is in {flags.output}")
