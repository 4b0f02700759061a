"""Starting a run from a Megatron checkpoint, and ending it with one."""

from pathlib import Path

from agentic_rl.core.parallelism import Parallelism
from agentic_rl.loop.files import replacing
from agentic_rl.weights.architecture import read_architecture
from agentic_rl.weights.checkpoint.layout import TRACKER_FILE, CheckpointLayout, iteration_folder
from agentic_rl.weights.checkpoint.read import McoreCheckpoint
from agentic_rl.weights.checkpoint.write import write_iteration
from agentic_rl.weights.hf_folder import (
    WeightFiles,
    copy_model_files,
    write_weights,
    writing_weights,
)
from agentic_rl.weights.mcore_names import padded_vocabulary


def as_hf_folder(
    start: McoreCheckpoint, model_files: Path, run_dir: Path, *, is_resuming: bool
) -> Path:
    """Every process of the run loads such a folder."""
    folder = run_dir / "start_model"
    if not (is_resuming and folder.exists()):
        with writing_weights(folder), replacing(folder) as scratch:
            write_weights(start.items(), scratch)
            copy_model_files(model_files, scratch, start["model.norm.weight"].dtype)
    return folder


def has_mcore_export(run_dir: Path, step: int) -> bool:
    tracker = run_dir / TRACKER_FILE  # which is written last
    is_named = tracker.exists() and tracker.read_bytes() == str(step).encode()
    return is_named and iteration_folder(run_dir, step).exists()


def export_mcore(
    run_dir: Path, step: int, start: McoreCheckpoint | None, trainer: Parallelism
) -> None:
    """In the layout that the run started from, or else in the trainer's."""
    export = run_dir / "export"
    config = read_architecture(export)
    vocabulary = padded_vocabulary(config, trainer.tensor)
    sizes = (trainer.tensor, trainer.pipeline, trainer.expert)
    layout = start.layout if start else CheckpointLayout(config, vocabulary, *sizes)
    folder = iteration_folder(run_dir, step)
    with writing_weights(folder), replacing(folder) as scratch:
        write_iteration(WeightFiles(export), layout, scratch, step)
    with replacing(run_dir / TRACKER_FILE) as scratch:
        scratch.write_text(str(step))
