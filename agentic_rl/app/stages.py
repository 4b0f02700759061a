"""Opening each stage's data and method, and the teachers that they name."""

import io
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import PIL.Image

from agentic_rl.app.algorithms import build_method
from agentic_rl.app.inputs import Inputs, check_folder_weights, open_architecture, open_tasks
from agentic_rl.app.layout import check_trainer_split
from agentic_rl.app.settings import policy_settings
from agentic_rl.cluster.layout import Layout
from agentic_rl.config.presets import NEED_HINTS
from agentic_rl.config.schema import Config
from agentic_rl.core.episode import Task
from agentic_rl.core.image import Image
from agentic_rl.core.templates import filled
from agentic_rl.data.store import place_of
from agentic_rl.errors import UserError
from agentic_rl.methods.base import GradientMethod
from agentic_rl.methods.sft.method import Demonstrations
from agentic_rl.models.architecture import has_vision, read_config, reshapes_logits
from agentic_rl.models.context import trainable_context
from agentic_rl.runtime.run_record import recorded_revision
from agentic_rl.testing import ScriptedModel
from agentic_rl.weights.hub import model_folder
from agentic_rl.weights.images import ImageProcessor
from agentic_rl.weights.tokenizer import read_tokenizer


@dataclass(frozen=True)
class Stage:
    config: Config
    tasks: Sequence[Task]
    new_method: Callable[[], GradientMethod]  # a restart needs one that has learned nothing


@dataclass(frozen=True)
class Curriculum:
    stages: list[Stage]
    teachers: dict[str, Path]


def open_curriculum(
    config: Config,
    inputs: Inputs,
    layout: Layout,
    *,
    downloads_weights: bool = True,
) -> Curriculum:
    stages = [_open_stage(own, config, inputs) for own in config.stage_configs()]
    teachers = {}
    for name in config.teachers_in_use:
        try:
            path, hub = config.distillation.teachers[name], config.model.hub
            revision = recorded_revision(config.run.dir, path)
            teachers[name] = model_folder(
                path, hub, with_weights=downloads_weights, revision=revision
            )
            _check_teacher(teachers[name], config, inputs, layout)
            check_folder_weights(config, path, teachers[name], is_needed=downloads_weights)
        except UserError as error:
            raise UserError(f"distillation.teachers.{name}: {error}") from error
    return Curriculum(stages, teachers)


def _open_stage(own: Config, config: Config, inputs: Inputs) -> Stage:
    name, source = own.algorithm.name, own.data.train
    tasks = inputs.train_tasks if source == config.data.train else open_tasks(source, own)
    if inputs.agent_is_plugin and (name in (*NEED_HINTS, "tempo") or own.algorithm.max_draws > 1):
        raise UserError(f"a plugin takes whole batches of tokens, so it cannot go with {name}")
    if own.algorithm.loss == "jsd" and reshapes_logits(inputs.model.architecture):
        raise UserError("algorithm.loss: jsd cannot go with a model that caps or scales its logits")
    _check_rows(own, tasks, inputs)
    codec = policy_settings(config, inputs.model).codec(inputs.model.folder)
    build_method(own, codec)  # so that a fault in the user's code shows now
    return Stage(own, tasks, lambda: build_method(own, codec))


def _check_rows(config: Config, tasks: Sequence[Task], inputs: Inputs) -> None:
    name, source, hint = config.algorithm.name, config.data.train, config.distillation.hint
    if config.is_given:
        never_asked = ScriptedModel("")
        policy = policy_settings(config, inputs.model).open(inputs.model.folder, never_asked)
        demonstrations = Demonstrations(policy, config.sft.prompt, config.sft.completion)
        demonstrations.check(tasks, lambda row: place_of(tasks, row, source))
    elif hint and name in (*NEED_HINTS, "opd"):
        for row, task in enumerate(tasks):
            filled(hint, task, f"{place_of(tasks, row, source)}: distillation.hint")


def _check_teacher(folder: Path, config: Config, inputs: Inputs, layout: Layout) -> None:
    student, teacher = inputs.model, open_architecture(config, folder)
    ours, theirs = (read_tokenizer(f).get_vocab() for f in (student.folder, folder))
    if different := [token for token, id in ours.items() if theirs.get(token) != id]:
        raise UserError(
            f"it has another vocabulary than model.path: {len(different):,} tokens differ, such as "
            f"{min(different, key=ours.get)!r}. A teacher scores the policy's own ids"
        )
    if teacher.vocab_size < student.architecture.vocab_size:
        raise UserError(
            f"it scores {teacher.vocab_size:,} ids, and the policy can sample "
            f"{student.architecture.vocab_size:,}"
        )
    if trainable_context(teacher) < student.context_tokens:
        raise UserError(
            f"its context has {trainable_context(teacher)} tokens; "
            "lower rollout.max_context_tokens to that"
        )
    if config.model.vision and not _sees_alike(student.folder, folder, config):
        raise UserError("with model.vision, it must turn an image into the policy's own tokens")
    check_trainer_split(layout, teacher)


def _sees_alike(student: Path, teacher: Path, config: Config) -> bool:
    PIL.Image.new("RGB", (300, 200)).save(file := io.BytesIO(), "PNG")
    image = Image(file.getvalue(), json.dumps(config.model.image_options))
    ids = (ImageProcessor(folder).ids(image) for folder in (student, teacher))
    return has_vision(read_config(teacher)) and next(ids) == next(ids)
