"""The fingerprints of all that a job names: its models, its data and its code."""

import ast
import hashlib
import site
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.machinery import ModuleSpec, PathFinder
from itertools import chain
from operator import attrgetter
from pathlib import Path

from agentic_rl.agents.library import Lessons
from agentic_rl.agents.roles_config import key_of
from agentic_rl.app.model_inputs import ModelInputs
from agentic_rl.app.setup import Setup
from agentic_rl.config.schema import Config
from agentic_rl.core.episode import POLICY
from agentic_rl.data.sets import TaskSets
from agentic_rl.data.tasks import canonical_rows, revision_of
from agentic_rl.errors import UserError
from agentic_rl.loop.checkpoints import Checkpoints
from agentic_rl.loop.replay import replay_files
from agentic_rl.runtime.hub import commit_of
from agentic_rl.runtime.load_object import is_in_a_file, split_agent_path
from agentic_rl.runtime.response_cache import fingerprint
from agentic_rl.runtime.run_record import Fingerprint, Part, RunRecord, read_record
from agentic_rl.weights.fingerprint import (
    config_digest,
    mcore_digest,
    tokenizer_digest,
    weights_digest,
)
from agentic_rl.weights.hf_folder import has_weights
from agentic_rl.weights.tokenizer import read_tokenizer

_SCRIPTS = (".py", ".sh", ".js")  # a file that the code names, it probably runs
_PACKAGE = Path(__file__).parents[1]


def code_digest(path: str) -> str:
    """A digest of `file.py:name`, `module:name` or a program, wherever its project is.

    Imports are read from the source, so one inside a function counts before it has run. Comments
    and layout do not count. Docstrings do, as a tool's is part of the prompt.
    """
    source, name = split_agent_path(path)
    if is_in_a_file(path):
        search = _Search(Path(source).absolute().parent)
        entry = [Path(source).absolute()]
    else:
        search = _Search(Path.cwd(), own_package=source.partition(".")[0])
        entry = list(search.module(source))
    waiting, digests = list(entry), dict[Path, str]()
    while waiting:
        if (file := waiting.pop()) not in digests:
            content, tree = _read(file)
            digests[file] = fingerprint(ast.unparse(tree) if tree else content.hex())
            waiting += search.used_by(file, tree) if tree else ()
    others = sorted((file.name, own) for file, own in digests.items() if file not in entry)
    return fingerprint([name, [digests[file] for file in entry], others])


def _read(file: Path) -> tuple[bytes, ast.Module | None]:
    try:
        content = file.read_bytes()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # importing the file gives them
            return content, ast.parse(content) if file.suffix in ("", ".py") else None
    except (SyntaxError, ValueError):  # a program in another language
        return content, None
    except OSError as error:
        raise UserError(f"{file} cannot be read: {error.strerror}") from error


class _Search:
    """Finds the files of the user's modules without importing them."""

    def __init__(self, folder: Path, own_package: str = "") -> None:
        self._folders, self._own_package = [str(folder), *sys.path], own_package
        libraries = [*site.getsitepackages(), site.getusersitepackages()]
        self._installed = [_PACKAGE, *map(Path, libraries)]

    def used_by(self, file: Path, tree: ast.Module) -> Iterator[Path]:
        for node in ast.walk(tree):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    yield from self.module(alias.name)
            elif isinstance(node, ast.ImportFrom):
                package = file.parents[node.level - 1] if node.level else None
                for alias in node.names:  # which may be a submodule
                    yield from self.module(f"{node.module or ''}.{alias.name}".strip("."), package)
            elif name := _imported_by_call(node):
                yield from self.module(name)
            elif isinstance(node, ast.Constant) and _names_a_script(node.value):
                yield from filter(Path.is_file, [file.parent / str(node.value)])

    def module(self, name: str, package: Path | None = None) -> Iterator[Path]:
        """Its file, after those of the packages that it is in. `package` holds a relative one."""
        top, *inner = name.split(".")
        if package:
            yield from filter(Path.is_file, [package / "__init__.py"])
            spec = PathFinder.find_spec(top, [str(package)])
        else:
            spec = self._top_level(top)
        while spec:
            if spec.origin and spec.origin.endswith(".py"):
                yield Path(spec.origin)
            folders = list(spec.submodule_search_locations or ())
            spec = PathFinder.find_spec(inner.pop(0), folders) if inner else None

    def _top_level(self, name: str) -> ModuleSpec | None:
        if not name or name in sys.stdlib_module_names:
            return None
        # The other finders know a project that is installed as editable.
        others = (finder.find_spec(name, None) for finder in sys.meta_path)
        spec = PathFinder.find_spec(name, self._folders) or next(filter(None, others), None)
        if not spec or name == self._own_package:
            return spec
        place = Path(spec.origin or next(iter(spec.submodule_search_locations or ()), ""))
        return None if any(map(place.is_relative_to, self._installed)) else spec


def _imported_by_call(node: ast.AST) -> str:
    match node:
        case ast.Call(
            ast.Name("import_module") | ast.Attribute(attr="import_module"),
            [ast.Constant(str(name)), *_],
        ):
            return name
    return ""


def _names_a_script(value: object) -> bool:
    is_short = isinstance(value, str) and len(value) < 200 and value.isprintable()
    return is_short and str(value).endswith(_SCRIPTS)


def training_fingerprints(setup: Setup, *, with_hub_weights: bool = True) -> list[Fingerprint]:
    of_policy = ((role, spec) for role, spec in setup.models.items() if spec.owner == POLICY)
    found = take_fingerprints(
        setup.config,
        model=setup.inputs.model,
        stage_tasks=[stage.tasks for stage in setup.stages],
        eval_tasks=setup.inputs.eval_tasks,
        folders={role: Path(spec.path) for role, spec in of_policy if spec.path},
        with_hub_weights=with_hub_weights,
    )
    if own := setup.reward_model:
        found += _weights("reward_model.path", own.config.path or "", own.folder, with_hub_weights)
    for name, model in setup.inputs.others.items():
        for each in _model(setup.config.of_model(name), model, with_hub_weights):
            key = each.key.replace("model", key_of(name), 1)
            found.append(each.model_copy(update={"key": key}))
    return found


def take_fingerprints(
    config: Config,
    *,
    model: ModelInputs | None,
    stage_tasks: Sequence[TaskSets],
    eval_tasks: TaskSets,
    folders: Mapping[str, Path] = {},  # of the roles that have a model of their own
    lessons: Lessons | None = None,
    with_hub_weights: bool = True,
) -> list[Fingerprint]:
    """A remote model has none. Without `with_hub_weights`, those may be partly downloaded."""
    state = Checkpoints(config.run.dir, config.run.keep_checkpoints).latest()
    done = state.step if state else 0
    earlier = read_record(config.run.dir).as_of(done)
    found = list(_code(config))
    if model:
        found += _model(config, model, with_hub_weights)
    for role, folder in folders.items():
        spec = config.models[role]
        found += _weights(spec.key or role, spec.path or "", folder, with_hub_weights)
    for number, tasks in enumerate(stage_tasks):
        if config.rollout.replay:
            found.append(_episodes(config.rollout.replay, config.run.steps, done, earlier))
        elif tasks:
            found.append(_tasks(data_key(config, number), "tasks", tasks, earlier))
    if config.data.eval:
        found.append(_tasks("data.eval", "held-out tasks", eval_tasks, earlier))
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
            digest=mcore_digest(model.mcore_weights.folder),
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
    keys = ("agent.path", "agent.setup", "agent.group_reward", "data.sampler")
    paths = {key: attrgetter(key)(config) for key in keys}
    paths |= {f"model.families[{n}]": path for n, path in enumerate(config.model.families)}
    if split_agent_path(config.rollout.backend)[1]:
        paths["rollout.backend"] = config.rollout.backend
    for number, stage in enumerate(config.stage_configs()):
        section = f"curriculum.stages[{number}].algorithm" if config.stage_schedule else "algorithm"
        for name in ("name", "loss", "advantage"):
            if split_agent_path(path := getattr(stage.algorithm, name) or "")[1]:
                paths[f"{section}.{name}"] = path
    for key, path in paths.items():
        if path and not (key == "agent.path" and config.hub.name):  # a hub's agent is our code
            yield Fingerprint(key=key, part="code", digest=code_digest(path), source=path)


def _tasks(key: str, part: Part, tasks: TaskSets, earlier: RunRecord) -> Fingerprint:
    before = earlier.input(key, part)
    digest, count, earlier_digest = hashlib.sha256(), 0, None
    if tasks.weights:  # a position in a mix depends on these, so nothing can be appended
        shares = [f"{weight / sum(tasks.weights):.9g}" for weight in tasks.weights]
        digest.update(repr((shares, tasks.starts)).encode())
    rows = chain.from_iterable(canonical_rows(own) for _, own in tasks.sets)
    for count, row in enumerate(rows, start=1):
        digest.update(row)
        if before and count == before.count:
            earlier_digest = digest.hexdigest()
    return Fingerprint(
        key=key,
        part=part,
        digest=digest.hexdigest(),
        source=str(tasks),
        revisions={s.source: found for s, own in tasks.sets if (found := revision_of(own))},
        count=count,
        earlier_digest=earlier_digest,
    )


def _episodes(source: Path, steps: int, done: int, earlier: RunRecord) -> Fingerprint:
    """It joins a short digest of each file, as one that is not yet trained on may be mended."""
    files = replay_files(source)[:steps]  # the run that writes them may be going on
    with ThreadPoolExecutor() as pool:
        digests = [digest.hex()[:16] for digest in pool.map(_file_digest, files)]
    key, digest = "rollout.replay", "".join(digests)
    found = Fingerprint(
        key=key, part="episodes", digest=digest, source=str(source), count=len(files)
    )
    before = earlier.input(key, "episodes")
    if before and before.digest.startswith("".join(digests[:done])):
        found.earlier_digest = before.digest
    return found


def _file_digest(file: Path) -> bytes:
    digest = hashlib.sha256()
    with file.open("rb") as opened:
        while chunk := opened.read(2**22):
            digest.update(chunk)
    return digest.digest()
