"""From a job to all that a run needs, opened and checked before Ray starts."""

import io
import json
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import PIL.Image
import torch
from pydantic import ValidationError

from agentic_rl.agents.policy import Policy
from agentic_rl.app.inputs import Inputs, open_inputs
from agentic_rl.app.layout import check_role_model, check_trainer_split, fit_layout
from agentic_rl.app.model_inputs import (
    ModelInputs,
    check_folder_weights,
    model_dtype,
    open_architecture,
    open_model_folder,
)
from agentic_rl.app.reward_model import reward_model_settings
from agentic_rl.app.role_models import about, trainer_roles
from agentic_rl.app.saved_config import with_todays_defaults
from agentic_rl.app.tasks import find_too_long, open_train_tasks
from agentic_rl.chat_models import NoSampler
from agentic_rl.cluster.layout import AvailableDevices, Layout
from agentic_rl.compat.agentsdk.fitting import fitted
from agentic_rl.config.load import Job, describe_errors
from agentic_rl.config.schema import Config
from agentic_rl.config.unused import warn_of_unused_keys
from agentic_rl.core.sampling import Image
from agentic_rl.data.sets import TaskSets
from agentic_rl.devices.device import Device
from agentic_rl.errors import UserError
from agentic_rl.loop.replay import replay_files
from agentic_rl.methods.base import GradientMethod
from agentic_rl.methods.registry import METHODS
from agentic_rl.models.architecture import has_vision, read_config, reshapes_logits
from agentic_rl.models.config import ModelSpec
from agentic_rl.models.context import trainable_context
from agentic_rl.models.registry import can_branch, read_architecture
from agentic_rl.reward_model.model import RewardModelSettings
from agentic_rl.runtime.log import logger
from agentic_rl.runtime.run_record import recorded_revision
from agentic_rl.samplers.backend import SamplerSettings
from agentic_rl.samplers.config import SAMPLERS
from agentic_rl.trainers.backend import TrainerSettings
from agentic_rl.weights.hub import model_folder
from agentic_rl.weights.images import ImageProcessor
from agentic_rl.weights.tokenizer import read_tokenizer


@dataclass(frozen=True)
class Stage:
    """One stage of a curriculum, or the whole run if it has none."""

    config: Config
    tasks: TaskSets
    too_long: frozenset[int]  # the tasks that are left out
    new_method: Callable[[], GradientMethod]  # a restart needs one that has learned nothing
    new_others: Callable[[], dict[str, GradientMethod]]  # for the trained `roles.models`


@dataclass(frozen=True)
class Setup:
    """A job whose inputs are opened and checked, and whose layout is chosen."""

    config: Config  # with each `auto` that depends on the model or the devices resolved
    inputs: Inputs
    layout: Layout
    stages: list[Stage]
    models: dict[str, ModelSpec]  # by role; their paths are folders
    reward_model: RewardModelSettings | None
    available: AvailableDevices
    is_placed: bool = False  # by the choice that `cluster.placement: auto` has recorded


def set_up(
    job: Job, available: AvailableDevices, *, is_here: bool = True, downloads_weights: bool = True
) -> Setup:
    """The devices are not `is_here` if the job is only checked for a cluster that is elsewhere."""
    config = with_sampler_chosen(adapted(job, available), available.device, is_here=is_here)
    _check_feed(config)
    inputs = open_inputs(config, downloads_weights=downloads_weights)
    config = config.with_reply_limit(inputs.model.context_tokens)
    layout = fit_layout(config, inputs.model.architecture, available)
    for name, other in inputs.others.items():
        with about(name):
            own, trains = config.of_model(name), config.roles.trains(name)
            check_role_model(own, layout.of_model(name), other.architecture, trains=trains)
    policy = inputs.model.policy(NoSampler())
    too_long = find_too_long(inputs.train_tasks, config, policy)
    config = config.with_steps_for(len(inputs.train_tasks) - len(too_long))
    # Only for the methods and the warnings, as the saved config keeps its `auto`.
    is_bfloat16 = model_dtype(config, layout.device) == torch.bfloat16
    typed = config.with_values({"model.dtype": "bfloat16"}) if is_bfloat16 else config
    stages = [_open_stage(own, config, inputs, policy, too_long) for own in typed.stage_configs()]
    models = open_models(config, inputs.model, layout, downloads_weights=downloads_weights)
    models |= trainer_roles(config, inputs.others)
    warn_of_unused_keys(with_todays_defaults(typed), agent_is_plugin=inputs.agent_is_plugin)
    if sleeps := layout.reward_model_takes_turns:
        config = _with_weights_kept_asleep(config)
    reward_model = reward_model_settings(
        config, layout.device, policy.context_tokens, sleeps=sleeps, with_weights=downloads_weights
    )
    return Setup(config, inputs, layout, stages, models, reward_model, available)


def _with_weights_kept_asleep(config: Config) -> Config:
    """Returns the config with sleep level 1, as no sync follows a reward model's turn."""
    key = "rollout.sleep_level"
    return config.with_values({key: 1}) if SAMPLERS[config.rollout.backend].uses(key) else config


def adapted(job: Job, available: AvailableDevices) -> Config:
    """Fits a translated AgentSDK config to the model and the devices, and says what changed."""
    if not job.translated_keys:
        return job.config
    model, keys = read_architecture(open_model_folder(job.config)), job.config.flat()
    model.max_position_embeddings = trainable_context(model)  # YaRN extends it
    accelerators = sum(available.free or ()) if available.device.is_accelerator else None
    changes = {
        key: value
        for key, value in fitted(keys, model, accelerators).items()
        if key in job.translated_keys and value != keys[key]
    }
    print("Read an AgentSDK config. The run's config.yaml has it in our keys.")
    for key, value in changes.items():
        print(f"  adapted to this model and machine: {key} from {keys[key]} to {value}")
    try:
        return job.config.with_values(changes)
    except ValidationError as error:
        raise UserError(f"after that, {describe_errors(error.errors())}") from None


def with_sampler_chosen(config: Config, device: Device, *, is_here: bool = True) -> Config:
    """Returns the config with `rollout.backend` resolved to a sampler that can run the job.

    For a device that is elsewhere, every sampler is taken to be installed there.
    """
    if config.rollout.is_remote:
        raise UserError(
            "a remote model's weights cannot be trained; it is for `eval`, `rollout` and "
            f"algorithm.name: {METHODS.names_of(lambda method: not method.trains_weights)}"
        )
    wanted = config.rollout.backend
    # The registry lists the simplest first, which suits a CPU, and the fastest last.
    usual = list(SAMPLERS.built_in)[:: -1 if device.is_accelerator else 1]
    usual = [name for name in usual if not SAMPLERS[name].is_only_by_name]
    names = usual if wanted == "auto" else [wanted]
    models = [config, *map(config.of_model, config.roles.local)]  # one back end samples them all
    refused = {
        name: [key for own in models for key in own.keys_refused_by(SAMPLERS.key, SAMPLERS[name])]
        for name in names
    }
    if not (able := [name for name in names if not refused[name]]):
        raise UserError(f"no sampler takes {' with '.join(keys[0] for keys in refused.values())}")
    lacking = {name: is_here and SAMPLERS[name].lacking(config.rollout, device) for name in able}
    if not (chosen := next((name for name in able if not lacking[name]), None)):
        raise UserError(f"rollout.backend: {lacking[able[0]]}")
    if chosen != able[0]:
        logger.warning(f"the slower {chosen} sampler is used, as {lacking[able[0]]}")
    # A copy, as the config of one of `roles.models` need not be valid for a whole run.
    rollout = config.rollout.model_copy(update={"backend": chosen})
    return config.model_copy(update={"rollout": rollout})


def sampler_settings(
    config: Config, model: ModelInputs, device: Device, *, sleeps: bool
) -> SamplerSettings:
    dtype, tokens = model_dtype(config, device), model.context_tokens
    return SamplerSettings(
        config.rollout, device, dtype, tokens, sleeps, model.template, config.model.families
    )


def trainer_settings(
    config: Config, model: ModelInputs, layout: Layout, models: dict[str, ModelSpec]
) -> TrainerSettings:
    device, offload, peak = layout.device, config.trainer.offload, config.cluster.peak_tflops
    takes_memory_names = SAMPLERS[config.rollout.backend].has_names_as_in_memory
    return TrainerSettings(
        config.trainer,
        config.model,
        device,
        model_dtype(config, device),
        layout.trainer,
        models,
        offloads=layout.takes_turns and (device.is_accelerator if offload == "auto" else offload),
        names_as_in_memory=takes_memory_names and not can_branch(read_config(model.folder)),
        template=model.template,
        peak_flops=None if peak == "auto" else peak * 1e12,
    )


def service_key(config: Config) -> str:
    if not (key := os.environ.get(config.serve.api_key_env, "").strip()):
        raise UserError(
            f"put the key that callers must send in the variable {config.serve.api_key_env}"
        )
    return key


def _check_feed(config: Config) -> None:
    run = config.run
    if config.is_served:
        if not config.method.can_serve:
            able = METHODS.names_of(lambda method: method.can_serve)
            raise UserError(f"a served completion has no group; set algorithm.name to {able}")
        if config.roles.listed:
            raise UserError("a served model has no agent, and so no roles")
        if run.epochs or run.start_from:
            raise UserError("a served model has no tasks, so no run.epochs and no run.start_from")
        service_key(config)
    if source := config.rollout.replay:
        files = replay_files(source)
        if any(file.parent in (run.dir / "episodes", run.dir / "eval") for file in files):
            raise UserError(f"rollout.replay: this run would overwrite {source}; change run.dir")
        if len(files) < run.steps:
            raise UserError(
                f"rollout.replay: {source} has the episodes of {len(files)} step(s), and "
                f"run.steps is {run.steps}"
            )


def _open_stage(
    own: Config, config: Config, inputs: Inputs, policy: Policy, too_long: frozenset[int]
) -> Stage:
    keys, tasks = own.algorithm, inputs.train_tasks
    if own.data.train != config.data.train:
        too_long = find_too_long(tasks := open_train_tasks(own), own, policy)
    if inputs.agent_is_plugin and (keys.max_draws > 1 or not own.method.takes_plugins):
        raise UserError(f"a plugin takes whole batches of tokens, so it cannot go with {keys.name}")
    if keys.loss == "jsd" and reshapes_logits(inputs.model.architecture):
        raise UserError("algorithm.loss: jsd cannot go with a model that caps or scales its logits")
    kind = METHODS[keys.name]
    others = {name: inputs.others[name].policy(NoSampler()) for name in own.roles.trained}

    def new_others() -> dict[str, GradientMethod]:
        return {name: kind.of(own.of_model(name), model) for name, model in others.items()}

    stage = Stage(own, tasks, too_long, lambda: kind.of(own, policy), new_others)
    stage.new_method().check_tasks(tasks, tasks.place)
    return stage


def open_models(
    config: Config, policy: ModelInputs, layout: Layout | None, *, downloads_weights: bool
) -> dict[str, ModelSpec]:
    """Returns each role's model, with a local folder for its path. A layout checks them too."""
    models = config.models
    for role, spec in models.items():
        if not (path := spec.path):
            continue
        try:
            hub, revision = config.model.hub, recorded_revision(config.run.dir, path)
            folder = model_folder(path, hub, with_weights=downloads_weights, revision=revision)
            if layout:
                _check_teacher(folder, config, policy, layout)
                check_folder_weights(config, path, folder, is_needed=downloads_weights)
        except UserError as error:
            raise UserError(f"{spec.key or role}: {error}") from error
        models[role] = replace(spec, path=str(folder))
    return models


def _check_teacher(folder: Path, config: Config, student: ModelInputs, layout: Layout) -> None:
    teacher = open_architecture(config, folder)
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
