"""Converting between Hugging Face folders and Megatron checkpoints, as a command and in a run."""

import tempfile
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from agentic_rl.app.saved_model import SavedModel
from agentic_rl.compat.mindspeed.checkpoint import (
    McoreCheckpoint,
    write_checkpoint,
    write_iteration,
)
from agentic_rl.compat.mindspeed.layout import TRACKER_FILE, CheckpointLayout, iteration_folder
from agentic_rl.config.paths import START_FOLDER, model_source
from agentic_rl.core.parallelism import Parallelism
from agentic_rl.errors import UserError
from agentic_rl.models.architecture import expert_count
from agentic_rl.models.mcore_layout import padded_vocabulary
from agentic_rl.models.registry import family_of, read_architecture
from agentic_rl.models.stages import layer_counts
from agentic_rl.runtime.files import filling, replacing
from agentic_rl.weights.hf_folder import (
    WeightFiles,
    copy_model_files,
    has_weights,
    write_weights,
    writing_weights,
)
from agentic_rl.weights.hub import model_folder
from agentic_rl.weights.places import check_weights, mtp_tensors, require_family
from agentic_rl.weights.transports import NamedTensors

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_KEPT_FILES = "hf_config"  # in a checkpoint that we write, so that it converts back on its own
_BESIDE_THE_ORIGINAL = "mg2hf"


@dataclass(frozen=True)
class _Model(Mapping[str, Tensor]):
    """Hugging Face's tensors, in the type to write."""

    tensors: Mapping[str, Tensor]
    config: PreTrainedConfig
    files: Path | None  # the folder that has its config and tokenizer
    dtype: torch.dtype | None

    def __getitem__(self, name: str) -> Tensor:
        tensor = self.tensors[name]
        is_bias = name.endswith(".e_score_correction_bias")  # rounding it would change routes
        cast = tensor if is_bias or not self.dtype else tensor.to(self.dtype)
        if not all(bound.isfinite() for bound in cast.aminmax()):
            raise UserError(f"{name} has values that are not finite in {cast.dtype}")
        return cast

    def __iter__(self) -> Iterator[str]:
        return iter(family_of(self.config).hf_shapes())

    def __len__(self) -> int:
        return len(family_of(self.config).hf_shapes())

    def mtp(self) -> NamedTensors:
        """The layers for multi-token prediction, as the original has them. No checkpoint does."""
        family = family_of(self.config)
        if self.files and family.mtp_prefixes and has_weights(self.files):
            original = WeightFiles(self.files)
            yield from ((name, original[name]) for name in mtp_tensors(original, family))


def convert(flags: Namespace) -> None:
    source = Path(flags.load_dir).resolve()
    # A run that has `run.export_mcore` is a Megatron checkpoint too.
    if (source / TRACKER_FILE).exists() or not (saved := SavedModel.find(source)):
        _convert(flags)
        return
    print(f"The model is that of {saved}", flush=True)
    with writing_weights(flags.save_dir):  # a temporary folder elsewhere may lack the room
        flags.save_dir.absolute().parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=".", dir=flags.save_dir.absolute().parent)
    with scratch as folder:
        with writing_weights(Path(folder)):
            saved.write(Path(folder))
        _convert(Namespace(**vars(flags) | {"load_dir": folder, "load_model_type": "hf"}))


def _convert(flags: Namespace) -> None:
    model, target = _open(flags), flags.save_dir
    dtype = model["model.norm.weight"].dtype
    if flags.save_model_type == "hf":
        if not model.files:
            raise UserError(
                "--hf-cfg-dir must name the original model, for its config and tokenizer"
            )
        target = target / _BESIDE_THE_ORIGINAL if _is_hf_folder(target) else target
        with new_folder("--save-dir", target) as scratch:
            write_weights(chain(model.items(), model.mtp()), scratch)
            copy_model_files(model.files, scratch, dtype)
    else:
        layout = _target_layout(flags, model.config)
        with new_folder("--save-dir", target) as scratch:
            write_checkpoint(model, layout, scratch)
            if model.files:
                copy_model_files(model.files, scratch / _KEPT_FILES, dtype)
                write_weights(model.mtp(), scratch / _KEPT_FILES)
    print(f"The converted model is in {target}")


def _open(flags: Namespace) -> _Model:
    source, dtype = Path(flags.load_dir), _DTYPES.get(flags.params_dtype)
    kind = flags.load_model_type or ("mg" if (source / TRACKER_FILE).exists() else "hf")
    if kind == "hf":
        folder = _hf_folder("--load-dir", flags.load_dir, with_weights=True)
        config, tensors = read_architecture(folder), WeightFiles(folder)
        require_family(tensors, family_of(config))
        check_weights(tensors)
        return _Model(tensors, config, folder, dtype)
    files = _original_files(flags)
    checkpoint = McoreCheckpoint(source, read_architecture(files) if files else None)
    return _Model(checkpoint, checkpoint.layout.config, files, dtype)


def _original_files(flags: Namespace) -> Path | None:
    if flags.hf_cfg_dir:
        return _hf_folder("--hf-cfg-dir", flags.hf_cfg_dir, with_weights=False)
    # convert_ckpt.py is given the original as its --save-dir.
    return next(filter(_is_hf_folder, [flags.save_dir, Path(flags.load_dir, _KEPT_FILES)]), None)


def _hf_folder(flag: str, value: str, *, with_weights: bool) -> Path:
    try:
        return model_folder(model_source(value, Path.cwd()), with_weights=with_weights)
    except UserError as error:
        raise UserError(f"{flag}: {error}") from error


def _is_hf_folder(folder: Path) -> bool:
    return (folder / "config.json").is_file()


def _target_layout(flags: Namespace, config: PreTrainedConfig) -> CheckpointLayout:
    tensor, has_experts = flags.target_tensor_parallel_size, bool(expert_count(config))
    return CheckpointLayout(
        config,
        padded_vocabulary(config, flags.make_vocab_size_divisible_by * tensor),
        tensor,
        flags.target_pipeline_parallel_size,
        flags.target_expert_parallel_size,
        flags.num_layers_per_virtual_pipeline_stage,
        flags.num_layer_list,
        flags.noop_layers,
        grouped_experts=has_experts and flags.moe_grouped_gemm,
        whole_experts=has_experts and flags.moe_tp_extend_ep,
    )


@contextmanager
def new_folder(flag: str, folder: Path) -> Iterator[Path]:
    with writing_weights(folder):
        try:
            with filling(folder) as scratch:
                yield scratch
        except FileExistsError:
            raise UserError(f"{flag}: {folder} is not an empty folder") from None


def as_hf_folder(
    start: McoreCheckpoint, model_files: Path, run_dir: Path, *, is_resuming: bool
) -> Path:
    """Every process of the run loads such a folder."""
    folder = run_dir / START_FOLDER
    if not (is_resuming and folder.exists()):
        with writing_weights(folder), replacing(folder) as scratch:
            mtp = _Model(start, start.layout.config, model_files, None).mtp()
            write_weights(chain(start.items(), mtp), scratch)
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
    layout = start.layout if start else _trainers_layout(config, trainer)
    folder = iteration_folder(run_dir, step)
    with writing_weights(folder), replacing(folder) as scratch:
        write_iteration(WeightFiles(export), layout, scratch, step)
    with replacing(run_dir / TRACKER_FILE) as scratch:
        scratch.write_text(str(step))


def _trainers_layout(config: PreTrainedConfig, trainer: Parallelism) -> CheckpointLayout:
    counts = layer_counts(config.num_hidden_layers, trainer.pipeline)
    return CheckpointLayout(
        config,
        padded_vocabulary(config, trainer.tensor),
        *(trainer.tensor, trainer.pipeline, trainer.expert),
        layers_per_stage=counts if len(set(counts)) > 1 else (),
    )
