"""`run.start_from`: a new run that goes on from another's checkpoint, optimizer and all."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from agentic_rl.agents.roles_config import key_of
from agentic_rl.app.fingerprints import data_key
from agentic_rl.app.saved_config import CONFIG_FILE, saved_values, trained_models
from agentic_rl.app.saved_model import SavedModel
from agentic_rl.config.schema import Config
from agentic_rl.errors import UserError
from agentic_rl.loop.checkpoints import RunState, is_checkpoint, verified_state
from agentic_rl.runtime.run_record import Fingerprint, RunRecord, read_record

# The checkpoint's tensors and the method's state mean nothing under other values.
_SAME_KEYS = (
    *("algorithm.name", "trainer.backend"),
    *("trainer.lora_rank", "trainer.lora_alpha", "trainer.lora_targets"),
)
_REMEDY = "To take only the weights, name the checkpoint in model.path instead"


@dataclass(frozen=True)
class Branch:
    checkpoint: Path
    state: RunState  # at the start of each stage's data that has changed
    appended: dict[int, list[tuple[int, int]]]


def find_branch(config: Config, inputs: list[Fingerprint]) -> Branch:
    try:
        return _find(config, inputs, Path(config.run.start_from or ""))
    except UserError as error:
        raise UserError(f"run.start_from: {error}") from error


def _find(config: Config, inputs: list[Fingerprint], path: Path) -> Branch:
    if not (saved := SavedModel.find(path)) or not is_checkpoint(saved.folder):
        raise UserError(
            f"{path} is no checkpoint, nor a run that has one. A model folder goes in model.path"
        )
    run_dir, state = saved.folder.parents[1], verified_state(saved.folder)
    if not (theirs := saved_values(run_dir)):
        raise UserError(f"{run_dir / CONFIG_FILE} is missing; keep the checkpoint in its run")
    if state.step >= config.run.steps:
        raise UserError(f"it is of step {state.step}, so run.steps must be more than that")
    record = read_record(run_dir).as_of(state.step)
    _require_same_model(config, inputs, theirs, record)
    stages = range(len(config.stage_configs()))
    kept = [n for n in stages if _has_same_order(config, inputs, theirs, record, n)]
    if config.run.epochs and not kept:
        raise UserError(
            f"the data is new, and steps go on from {state.step}; set run.steps, not run.epochs"
        )
    if config.stage_schedule:
        steps, *own = state.groups_taken
        taken: Any = [steps, *(own[n] if n in kept else 0 for n in stages)]
    else:
        taken = state.groups_taken if kept else 0
    state = replace(state, groups_taken=taken, tasks=state.tasks if kept else None)
    return Branch(saved.folder, state, {n: at for n, at in record.appended.items() if n in kept})


def _require_same_model(
    config: Config, inputs: list[Fingerprint], theirs: dict[str, Any], record: RunRecord
) -> None:
    ours = config.flat()
    # The first release kept no fingerprints, so there the paths must do.
    keys = _SAME_KEYS + (() if record.inputs else ("model.path", "model.mcore_weights"))
    for key in keys:
        if (before := theirs.get(key, ours[key])) != ours[key] and not _is_same_file(
            before, ours[key]
        ):
            raise UserError(f"that run has {key} {before}, and this one {ours[key]}. {_REMEDY}")
    if len(theirs.get("curriculum.stages", ())) != len(config.curriculum.stages):
        raise UserError(f"that run has another number of curriculum.stages. {_REMEDY}")
    if trained_models(theirs) != trained_models(ours):
        raise UserError(f"that run trains other roles.models than this one. {_REMEDY}")
    trained = ("model.", *(f"{key_of(name)}." for name in config.roles.trained))
    for own in inputs:
        is_model = own.key.startswith(trained) and own.part in ("weights", "tokenizer")
        if is_model and (was := record.input(own.key, own.part)) and was.digest != own.digest:
            raise UserError(
                f"that run began with other {own.part} than {own.key} has, so give this one "
                f"{was.source}. {_REMEDY}"
            )


def _is_same_file(before: Any, now: Any) -> bool:
    """Whether both are one `file.py:Class` of the user's, in a project that may have moved."""
    return ".py:" in str(before) and Path(before).name == Path(str(now)).name


def _has_same_order(
    config: Config, inputs: list[Fingerprint], theirs: dict[str, Any], record: RunRecord, stage: int
) -> bool:
    ours, key = config.flat(), data_key(config, stage)
    if any(theirs[name] != ours[name] for name in ("run.seed", "data.shuffle")):
        return False
    if not (before := record.input(key, "tasks")):
        return all(theirs.get(name) == ours[name] for name in ("data.train", "curriculum.stages"))
    return any((own.key, own.digest) == (key, before.digest) for own in inputs)
