"""A saved model as `model.path`. Every process loads a Hugging Face folder, so it becomes one."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from agentic_rl.app.run_dir import check_no_outputs, check_writable, claimed
from agentic_rl.app.saved_config import saved_values
from agentic_rl.app.saved_model import SavedModel
from agentic_rl.config.paths import ORIGIN_FILE, START_FOLDER
from agentic_rl.config.schema import Config
from agentic_rl.core.model import OTHERS_FOLDER
from agentic_rl.errors import UserError
from agentic_rl.runtime.files import read_object, replacing, write_object, writing
from agentic_rl.runtime.run_record import has_trained


def named_checkpoint(config: Config, flag: Path | None = None) -> SavedModel | None:
    """Returns the saved model that `--checkpoint` names, or else any that `model.path` does."""
    if config.rollout.is_remote and flag:
        raise UserError("with rollout.backend: remote, there can be no --checkpoint")
    path = flag.resolve() if flag else Path(config.model.path)
    saved = SavedModel.find(path) if path.is_absolute() and not config.rollout.is_remote else None
    if flag and not saved:
        raise UserError(
            f"{flag} is not a checkpoint, nor a run that has one; a model folder such as "
            "export/ goes in model.path"
        )
    return saved


@contextmanager
def with_checkpoint_as_folder(
    config: Config, flag: Path | None = None, *, with_weights: bool = True
) -> Iterator[Config]:
    """Yields the config with any checkpoint that it names written to a temporary folder.

    It is for a command that trains nothing, and so needs the folder only while it runs.
    """
    if not flag and (kept := _kept_start(config)) and not with_weights:
        yield kept
    else:
        saved = named_checkpoint(config, flag)
        with as_folder(config, saved, is_flag=bool(flag), with_weights=with_weights) as own:
            yield own


@contextmanager
def as_folder(
    config: Config, saved: SavedModel | None, *, is_flag: bool, with_weights: bool = True
) -> Iterator[Config]:
    """Yields the config with that model, if there is one. `is_flag` if `--checkpoint` named it.

    That flag also gives each trained one of `roles.models` its weights of the same step.
    """
    if not saved:
        yield config
        return
    print(f"The model is that of {saved}", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        with writing(folder := Path(scratch, f"step_{saved.step}")):
            saved.write(folder, with_weights=with_weights, usual=config.flat() if is_flag else None)
        values: dict[str, Any] = {"model.path": str(folder), "model.mcore_weights": None}
        for name in config.roles.trained if is_flag else ():
            with writing(own := Path(scratch, OTHERS_FOLDER, name)):
                saved.of_model(name).write(own, with_weights=with_weights, usual=config.flat())
            values.setdefault("roles.models", config.flat()["roles.models"])[name]["path"] = str(
                own
            )
        yield config.with_values(values)


def with_start_model(config: Config) -> Config:
    """Returns the config for training, with a checkpoint in `model.path` copied into the run.

    The run keeps its own copy, as the other run may go on and remove that checkpoint.
    """
    if kept := _kept_start(config):
        return kept
    if not (saved := named_checkpoint(config)):
        return config
    run_dir, digest = config.run.dir, saved.digest()
    if config.model.mcore_weights:
        raise UserError("model.path is a checkpoint, so there can be no model.mcore_weights")
    if read_object(run_dir / START_FOLDER / ORIGIN_FILE).get("digest") != digest:
        if has_trained(run_dir):
            raise UserError(
                f"model.path is {saved}, and the run in {run_dir} started from another model; "
                "restore it to resume, or choose another run.dir"
            )
        check_writable(run_dir)
        if not saved_values(run_dir):
            check_no_outputs(run_dir)
        origin = {"source": config.model.path, "step": saved.step, "digest": digest}
        with claimed(config), replacing(run_dir / START_FOLDER) as scratch:
            saved.write(scratch)
            write_object(scratch / ORIGIN_FILE, origin)
    print(f"The starting model is that of {saved}", flush=True)
    return config.with_values({"model.path": str(run_dir / START_FOLDER)})


def _kept_start(config: Config) -> Config | None:
    """Returns the config of a run that has trained from its copy of what `model.path` then was."""
    folder = config.run.dir / START_FOLDER
    origin = read_object(folder / ORIGIN_FILE)
    is_kept = origin.get("source") == config.model.path and has_trained(config.run.dir)
    return config.with_values({"model.path": str(folder)}) if is_kept else None
