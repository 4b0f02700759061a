"""A model that a run has saved, as a checkpoint or as its best, and writing it as a folder."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from agentic_rl.agents.roles_config import key_of
from agentic_rl.app.model_inputs import read_template
from agentic_rl.app.saved_config import CONFIG_FILE, moved, saved_values
from agentic_rl.config.paths import CHECKPOINT_PATH, START_FOLDER
from agentic_rl.core.chat_template import TemplateChoice
from agentic_rl.core.episode import POLICY
from agentic_rl.core.model import OTHERS_FOLDER, role_of
from agentic_rl.errors import UserError
from agentic_rl.loop.best import BEST_FILE, BEST_FOLDER, Kept
from agentic_rl.loop.checkpoints import checkpoints_in, is_checkpoint, verified_state
from agentic_rl.models.architecture import read_config
from agentic_rl.models.registry import family_of, register_families
from agentic_rl.runtime.files import read_object
from agentic_rl.runtime.response_cache import fingerprint
from agentic_rl.runtime.run_record import Part, read_record, recorded_revision
from agentic_rl.trainers.config import TRAINERS
from agentic_rl.weights.export import with_rest_of, write_policy_files
from agentic_rl.weights.fingerprint import pieces_digest, weights_digest
from agentic_rl.weights.hf_folder import WeightFiles, has_weights, model_files, write_weights
from agentic_rl.weights.hub import model_folder
from agentic_rl.weights.pieces import has_pieces, open_tensors
from agentic_rl.weights.tokenizer import read_tokenizer
from agentic_rl.weights.trained import (
    from_master_weights,
    read_adapters,
    with_adapters_merged,
    write_adapters,
)

Keys = dict[str, Any]  # a config's values, by dotted key


@dataclass(frozen=True)
class SavedModel:
    folder: Path
    step: int
    model: str = POLICY  # or one of the run's trained `roles.models`

    @classmethod
    def find(cls, path: Path) -> "SavedModel | None":
        """Returns the one in a checkpoint's folder or a `best/`, or a run's newest checkpoint."""
        if kept := Kept.read(path) if path.is_dir() else None:
            return cls(path, kept.step)
        if CHECKPOINT_PATH.search(str(path)) and not path.exists():
            return cls.of_step(path.parents[1], int(path.name.removeprefix("step_")))
        if (path / "config.json").exists():
            return None
        if is_checkpoint(folder := [path, *checkpoints_in(path).values()][-1]):
            return cls(folder, verified_state(folder, _tensors_in(folder)).step)
        return None

    @classmethod
    def of_step(cls, run_dir: Path, step: int) -> "SavedModel":
        """Returns that step's checkpoint, or else the best or the final model if that is of it."""
        best, exported = Kept.read(run_dir / BEST_FOLDER), read_record(run_dir).exported_step
        folders = {exported: run_dir / "export"} if exported else {}
        folders |= {best.step: run_dir / BEST_FOLDER} if best else {}
        folders = {n: folder for n, folder in folders.items() if has_weights_in(folder)}
        folders |= {
            n: folder for n, folder in checkpoints_in(run_dir).items() if is_checkpoint(folder)
        }
        if step not in folders:
            kept = ", ".join(map(str, sorted(folders))) or "none"
            raise UserError(
                f"{run_dir} has no model of step {step}; the steps that it has kept are {kept} "
                "(see run.save_every and run.keep_checkpoints)"
            )
        if is_checkpoint(folders[step]):
            verified_state(folders[step], _tensors_in(folders[step]))
        return cls(folders[step], step)

    def of_model(self, name: str) -> "SavedModel":
        """Returns the same step's copy of one of `roles.models`."""
        if name == POLICY:
            return self
        own, is_whole = replace(self, model=name), not is_checkpoint(self.folder)
        if not (self.folder / (f"{OTHERS_FOLDER}/{name}" if is_whole else own._tensors)).is_dir():
            raise UserError(f"{self.folder} has no model {name}; its run did not train one")
        if not is_whole:
            verified_state(self.folder, own._tensors)
        return own

    @property
    def _tensors(self) -> str:
        return _tensors_in(self.folder, role_of(self.model))

    def __str__(self) -> str:
        return f"step {self.step}, from {self.folder}"

    def digest(self) -> str:
        is_folder = not is_checkpoint(self.folder)
        tensors = self.folder if is_folder else self.folder / _tensors_in(self.folder)
        return pieces_digest(tensors) if has_pieces(tensors) else weights_digest(tensors)

    def write(self, target: Path, *, with_weights: bool = True, usual: Keys | None = None) -> None:
        """Writes what the run would have exported.

        `usual` is a job that will only sample from it. That job's template is used, and its keys
        stand in for a run that is gone.
        """
        if not is_checkpoint(self.folder):
            return self._copy(target, with_weights)
        origin = _Origin(self.folder.parents[1], usual or {}, self.model)
        needs_base = not usual or self._tensors.endswith("adapters")
        base = origin.base(with_weights=with_weights and needs_base)
        template = TemplateChoice() if usual else origin.template(base)
        write_policy_files(base, target, origin.dtype, template)
        if with_weights:
            self._write_weights(origin, base, target)
        return None

    def _copy(self, target: Path, with_weights: bool) -> None:
        source = self.folder if self.model == POLICY else self.folder / OTHERS_FOLDER / self.model
        found = (file.relative_to(source) for file in source.rglob("*") if file.is_file())
        names = (name for name in found if name.parts[0] != OTHERS_FOLDER)
        for name in set(names if with_weights else model_files(source)) - {Path(BEST_FILE)}:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source / name, target / name)

    def _write_weights(self, origin: "_Origin", base: Path, target: Path) -> None:
        files, keys = open_tensors(self.folder / self._tensors), origin.keys
        if files.folder.name == "adapters":
            adapters, alpha = read_adapters(files), keys["trainer.lora_alpha"]
            tensors = with_adapters_merged(WeightFiles(base), adapters, alpha, origin.dtype)
            write_adapters(adapters, alpha, keys["model.path"], target / "adapter")
        else:
            in_memory = not TRAINERS[keys["trainer.backend"]].has_own_layers
            if not (in_memory or has_weights(base)) and family_of(read_config(base)).expert_biases:
                raise UserError(
                    f"a checkpoint lacks the experts' biases, and {base} has no weights"
                )
            tensors = from_master_weights(files, base, origin.dtype, names_as_in_memory=in_memory)
        write_weights(with_rest_of(base, tensors) if has_weights(base) else tensors, target)


def has_weights_in(folder: Path) -> bool:
    return folder.is_dir() and has_weights(folder)


def _tensors_in(checkpoint: Path, role: str = POLICY) -> str:
    return f"{role}/adapters" if (checkpoint / role / "adapters").exists() else f"{role}/weights"


def _as_the_policy(keys: Keys, model: str) -> Keys:
    """The keys, with those of one of `roles.models` in the place of the policy's."""
    if not (own := keys.get("roles.models", {}).get(model)):
        return keys
    names = ("path", "chat_template", "chat_template_kwargs", "mcore_weights")
    return keys | {f"model.{name}": own.get(name) for name in names}


class _Origin:
    """What a checkpoint lacks, and its run knows: the starting model, the template and the type."""

    def __init__(self, run_dir: Path, usual: Keys, model: str) -> None:
        self._dir, self._record = run_dir, read_record(run_dir)
        if not (keys := saved_values(run_dir) or usual):
            raise UserError(
                f"a checkpoint has no config and no tokenizer, and {run_dir / CONFIG_FILE}, which "
                "would say where those are, is missing; keep it in its run's directory"
            )
        keys = moved(keys, Path(keys["run.dir"]), run_dir) if keys is not usual else usual
        self.keys, self._section = _as_the_policy(keys, model), "model"
        if model != POLICY:
            self._section = key_of(model)
        self._usual_path = _as_the_policy(usual, model).get("model.path")

    @property
    def dtype(self) -> torch.dtype:
        """Older runs did not record an `auto`. With no export either, nothing is rounded."""
        exported = read_object(self._dir / "export/config.json").get("dtype")
        name = self._record.dtype or exported or self.keys["model.dtype"]
        return getattr(torch, "float32" if name == "auto" else name)

    def base(self, *, with_weights: bool) -> Path:
        register_families(tuple(self.keys.get("model.families", ())))
        path, hub = self.keys["model.path"], self.keys.get("model.hub", "huggingface")
        if self.keys.get("model.mcore_weights") and (self._dir / START_FOLDER).exists():
            return self._dir / START_FOLDER
        if path.startswith("/") and not Path(path).exists():
            path = self._usual_path or path
        try:
            revision = recorded_revision(self._dir, path)
            folder = model_folder(path, hub, with_weights=with_weights, revision=revision)
        except UserError as error:
            raise UserError(
                f"the run in {self._dir} started from a model that is needed: {error}"
            ) from error
        if with_weights and has_weights(folder):
            self._require_same("path", "weights", weights_digest(folder), path)
        return folder

    def template(self, base: Path) -> TemplateChoice:
        file = self.keys.get("model.chat_template")
        text = read_template(Path(file)) if file else None
        used = fingerprint(read_tokenizer(base, text).chat_template)
        self._require_same("chat_template", "template", used, file or base)
        return TemplateChoice(text, self.keys.get("model.chat_template_kwargs", {}))

    def _require_same(self, key: str, part: Part, digest: str, source: object) -> None:
        before = self._record.input(f"{self._section}.{key}", part)
        if before and before.digest != digest:
            raise UserError(f"{source} no longer has the {part} of the run in {self._dir}")
