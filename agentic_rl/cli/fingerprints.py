"""The fingerprints of all that a job names: its models, its data and its code."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from agentic_rl.cli.inputs import Inputs, ModelInputs
from agentic_rl.cli.stages import Curriculum
from agentic_rl.config.schema import Config
from agentic_rl.core.agent_path import split_agent_path
from agentic_rl.core.code_digest import code_digest
from agentic_rl.core.episode import Task
from agentic_rl.core.hub import commit_of
from agentic_rl.core.library import Lessons
from agentic_rl.core.memo import fingerprint
from agentic_rl.core.run_record import Fingerprint, Part, RunRecord, read_record
from agentic_rl.data.tasks import canonical_rows, revision_of
from agentic_rl.loop.checkpoints import Checkpoints
from agentic_rl.loop.replay import replay_files
from agentic_rl.weights.architecture import read_tokenizer
from agentic_rl.weights.fingerprint import (
    config_digest,
    megatron_digest,
    tokenizer_digest,
    weights_digest,
)
from agentic_rl.weights.hf_folder import has_weights


def training_fingerprints(
    config: Config, inputs: Inputs, curriculum: Curriculum, *, with_hub_weights: bool = True
) -> list[Fingerprint]:
    return take_fingerprints(
        config,
        model=inputs.model,
        stage_tasks=[stage.tasks for stage in curriculum.stages],
        eval_tasks=inputs.eval_tasks,
        teachers=curriculum.teachers,
        with_hub_weights=with_hub_weights,
    )


def take_fingerprints(
    config: Config,
    *,
    model: ModelInputs | None,
    stage_tasks: Sequence[Sequence[Task]],
    eval_tasks: Sequence[Task],
    teachers: Mapping[str, Path] = {},
    lessons: Lessons | None = None,
    with_hub_weights: bool = True,
) -> list[Fingerprint]:
    """A remote model has none. Without `with_hub_weights`, those may be partly downloaded."""
    state = Checkpoints(config.run.dir, config.run.keep_checkpoints).latest()
    earlier = read_record(config.run.dir).as_of(state.step if state else 0)
    found = list(_code(config))
    if model:
        found += _model(config, model, with_hub_weights)
    for name, folder in teachers.items():
        source = config.distillation.teachers[name]
        found += _weights(f"distillation.teachers.{name}", source, folder, with_hub_weights)
    for number, (stage, tasks) in enumerate(zip(config.stage_configs(), stage_tasks, strict=True)):
        if config.rollout.replay:
            found.append(_episodes(config.rollout.replay, config.run.steps, earlier))
        elif tasks:
            found.append(
                _tasks(data_key(config, number), "tasks", stage.data.train, tasks, earlier)
            )
    if config.data.eval:
        found.append(_tasks("data.eval", "held-out tasks", config.data.eval, eval_tasks, earlier))
    if config.library.start:
        digest, source = fingerprint(lessons), str(config.library.start)
        found.append(Fingerprint(key="library.start", part="lessons", digest=digest, source=source))
    return list({(own.key, own.part): own for own in found}.values())


def data_key(config: Config, stage: int) -> str:
    """The key that names a stage's tasks."""
    return f"curriculum.stages[{stage}].data" if config.curriculum.stages else "data.train"


def _model(config: Config, model: ModelInputs, with_hub_weights: bool) -> Iterator[Fingerprint]:
    source, folder = config.model.path, model.folder
    if model.mcore_weights:
        yield Fingerprint(
            key="model.mcore_weights",
            part="weights",
            digest=megatron_digest(model.mcore_weights.folder),
            source=str(config.model.mcore_weights),
        )
    else:
        yield from _weights("model.path", source, folder, with_hub_weights)
    tokenizer = read_tokenizer(folder, model.template.text)
    parts: dict[Part, str] = {
        "tokenizer": tokenizer_digest(tokenizer),
        "config.json": config_digest(folder),
    }
    for part, digest in parts.items():
        revision = commit_of(folder)
        yield Fingerprint(
            key="model.path", part=part, digest=digest, source=source, revision=revision
        )
    digest = fingerprint(tokenizer.chat_template)
    yield Fingerprint(key="model.chat_template", part="template", digest=digest)


def _weights(key: str, source: str, folder: Path, with_hub_weights: bool) -> Iterator[Fingerprint]:
    if (with_hub_weights or Path(source).is_absolute()) and has_weights(folder):
        digest, revision = weights_digest(folder), commit_of(folder)
        yield Fingerprint(key=key, part="weights", digest=digest, source=source, revision=revision)


def _code(config: Config) -> Iterator[Fingerprint]:
    paths = {"agent.path": config.agent.path}
    for number, stage in enumerate(config.stage_configs()):
        section = f"curriculum.stages[{number}].algorithm" if config.rota else "algorithm"
        for name in ("name", "loss", "advantage"):
            if split_agent_path(path := getattr(stage.algorithm, name) or "")[1]:
                paths[f"{section}.{name}"] = path
    for key, path in paths.items():
        if path:
            yield Fingerprint(key=key, part="code", digest=code_digest(path), source=path)


def _tasks(
    key: str, part: Part, source: str, tasks: Sequence[Task], earlier: RunRecord
) -> Fingerprint:
    found = _sequence(key, part, canonical_rows(tasks), earlier)
    return found.model_copy(update={"source": source, "revision": revision_of(tasks)})


def _episodes(source: Path, steps: int, earlier: RunRecord) -> Fingerprint:
    """Of the files that the run will use, as the one that writes them may be going on."""
    before = earlier.input("rollout.replay", "episodes")
    files = replay_files(source)[: max(steps, (before and before.count) or 0)]
    with ThreadPoolExecutor() as pool:
        found = _sequence("rollout.replay", "episodes", pool.map(_file_digest, files), earlier)
    return found.model_copy(update={"source": str(source)})


def _file_digest(file: Path) -> bytes:
    digest = hashlib.sha256()
    with file.open("rb") as opened:
        while chunk := opened.read(2**22):
            digest.update(chunk)
    return digest.digest()


def _sequence(key: str, part: Part, items: Iterable[bytes], earlier: RunRecord) -> Fingerprint:
    before = earlier.input(key, part)
    digest, count, earlier_digest = hashlib.sha256(), 0, None
    for count, item in enumerate(items, start=1):
        digest.update(item)
        if before and count == before.count:
            earlier_digest = digest.hexdigest()
    return Fingerprint(
        key=key, part=part, digest=digest.hexdigest(), count=count, earlier_digest=earlier_digest
    )
