"""Saving a run's state between steps, and finding the newest sound copy of it."""

import asyncio
import copy
import functools
import json
import re
import shutil
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from agentic_rl.core.model import Learners, PendingSave, StoredInBackground
from agentic_rl.errors import ProcessDiedError, UserError
from agentic_rl.runtime.checksums import (
    CHECKSUMS_FILE,
    Checksum,
    first_mismatch,
    read_checksums,
    write_checksums,
)
from agentic_rl.runtime.files import flush, link_or_copy, remove, replacing, writing
from agentic_rl.runtime.log import logger

FORMAT_VERSION = 3  # formats 1 and 2 have whole tensors in safetensors, and 1 has no checksums
_STATE_FILE = "state.json"
_SET_ASIDE = ".damaged"
_MALFORMED = (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError, SafetensorError)
_Stamp = tuple[tuple[Path, int, int], ...]


@dataclass(frozen=True)
class RunState:
    step: int
    groups_taken: Any  # the feed's position
    algorithm: dict[str, Any]
    tasks: int | None = None  # in the data that `groups_taken` is a position in
    skipped_steps: list[int] = field(default_factory=list)  # that count towards the guard's limit


class Checkpoints:
    """A run's `checkpoints/` folder: it writes, verifies, loads and rotates them."""

    def __init__(self, run_dir: Path, keep: int) -> None:
        self._root = run_dir / "checkpoints"
        self._keep = keep
        self._written: dict[Path, _Stamp] = {}
        self._saving: asyncio.Task[None] | None = None
        self._is_awaited = asyncio.Event()

    def latest(self) -> RunState | None:
        """Returns the state of the newest sound checkpoint, and changes nothing."""
        problems = []
        for folder in reversed(self._folders()):
            if not (damage := _damage(folder)):
                return _read_state(folder)[0]
            problems.append(f"\n  {folder.name}: {damage}")
        if problems:
            raise UserError(
                f"every checkpoint in {self._root} is damaged, and nothing was changed. Restore "
                f"one from a copy, or choose another run.dir:{''.join(problems)}"
            )
        return None

    def set_aside_after(self, step: int) -> None:
        """Renames the damaged checkpoints that `latest` passed over to find this step's."""
        for folder in self._folders():
            if _step_of(folder) > step:
                damage, aside = _damage(folder), folder.with_suffix(_SET_ASIDE)
                with writing(aside):
                    remove(aside)
                    folder.rename(aside)
                logger.warning(
                    f"the checkpoint {folder} is damaged ({damage}), so the run resumes after "
                    f"step {step}. It is kept as {aside.name} until the run is past it"
                )

    def states(self) -> Iterator[RunState]:
        """Yields the state of each checkpoint that may be sound, oldest first, unverified."""
        for folder in self._folders():
            with suppress(*_MALFORMED):
                yield _read_state(folder)[0]

    async def begin_save(self, state: RunState, roles: Learners) -> None:
        """Returns once training may go on. The checkpoint appears when all of it is written."""
        await self.wait()
        state, saves = copy.deepcopy(state), []
        draft = self._root / f".{self._folder(state.step).name}.writing"
        async with self._discarding_on_error(draft, state.step):
            await asyncio.to_thread(self._remove_leftovers)
            draft.mkdir(parents=True)
            for role, model in roles.trainable().items():
                if isinstance(model, StoredInBackground):
                    saves.append(await model.begin_save(draft / role))
                else:
                    await model.save(draft / role)
        self._is_awaited = asyncio.Event()
        self._saving = asyncio.create_task(self._complete(draft, state, saves))
        if not saves:
            await self.wait()

    async def wait(self) -> None:
        """Waits for the save under way, if there is one, and raises its error."""
        saving, self._saving = self._saving, None
        if saving:
            self._is_awaited.set()
            await saving

    async def raise_if_failed(self) -> None:
        if self._saving and self._saving.done():
            await self.wait()

    def abandon(self) -> None:
        """Gives up the save under way, for a run that is ending with an error of its own."""
        saving, self._saving = self._saving, None
        if saving and not saving.cancel() and (failure := saving.exception()):
            logger.warning(f"the last checkpoint was not saved: {failure}")

    def adopt(self, source: Path, state: RunState) -> None:
        """Makes another run's checkpoint this run's own, which that run may then remove."""
        known = read_checksums(source) if (source / CHECKSUMS_FILE).exists() else {}
        known.pop(_STATE_FILE, None)
        with replacing(self._folder(state.step)) as scratch:
            own = shutil.ignore_patterns(_STATE_FILE, CHECKSUMS_FILE)
            shutil.copytree(source, scratch, ignore=own, copy_function=link_or_copy)
            self._finish(scratch, state, known)

    async def load(self, state: RunState, roles: Learners) -> None:
        for role, model in roles.trainable().items():
            await model.load(self._folder(state.step) / role)

    async def _complete(self, draft: Path, state: RunState, saves: list[PendingSave]) -> None:
        """Waits for the roles' writing, and then makes their folder a checkpoint."""
        async with self._discarding_on_error(draft, state.step):
            ends = [_finish_when_due(save, self._is_awaited) for save in saves]
            failures = filter(None, await asyncio.gather(*ends, return_exceptions=True))
            for failure in sorted(failures, key=lambda f: not isinstance(f, ProcessDiedError)):
                raise failure
            await asyncio.to_thread(self._commit, draft, state)

    @asynccontextmanager
    async def _discarding_on_error(self, draft: Path, step: int) -> AsyncIterator[None]:
        """Removes the unfinished folder if writing it fails.

        After a death or an interruption ranks may still write, so the next save tidies up.
        """
        try:
            with writing(self._folder(step)):
                yield
        except ProcessDiedError:
            raise
        except UserError:
            await asyncio.to_thread(shutil.rmtree, draft, ignore_errors=True)
            raise

    def _commit(self, draft: Path, state: RunState) -> None:
        self._finish(draft, state, {})
        with replacing(folder := self._folder(state.step)) as scratch:
            draft.rename(scratch)
        self._written[folder] = _stamp(folder)
        with writing(self._root):
            self._rotate(state.step)

    def _finish(self, scratch: Path, state: RunState, known: dict[str, Checksum]) -> None:
        record = {"format_version": FORMAT_VERSION, **asdict(state)}
        (scratch / _STATE_FILE).write_text(json.dumps(record, indent=2, default=str))
        write_checksums(scratch, known)
        flush(scratch)
        # With no older one to fall back to, this one must prove itself before it replaces that.
        if self._keep == 1 and self._folders() and (damage := _damage(scratch)):
            raise OSError(f"when it was read back, {damage}")

    def _rotate(self, step: int) -> None:
        """Removes all but the newest sound checkpoints. A damaged one does not count."""
        folders, kept = self._folders(), 0
        for folder in reversed(folders) if len(folders) > self._keep else ():
            if kept < self._keep and self._is_sound(folder):
                kept += 1
            else:  # renamed first, so that half a checkpoint never passes for one
                folder.rename(folder.with_name(f".{folder.name}.old"))
                self._written.pop(folder, None)
        for folder in self._folders(_SET_ASIDE):
            if _step_of(folder) <= step:
                remove(folder)
        self._remove_leftovers()

    def _is_sound(self, folder: Path) -> bool:
        """Whether it is undamaged. One untouched since we wrote it is not read: it may be huge."""
        return self._written.get(folder) == _stamp(folder) or not _damage(folder)

    def _remove_leftovers(self) -> None:
        for leftover in self._root.glob(".step_*"):
            remove(leftover)

    def _folder(self, step: int) -> Path:
        return self._root / f"step_{step:06d}"

    def _folders(self, suffix: str = "") -> list[Path]:
        found = (p for p in self._root.glob("step_*") if re.fullmatch(rf"step_\d+{suffix}", p.name))
        return sorted(found, key=_step_of)


async def _finish_when_due(save: PendingSave, is_awaited: asyncio.Event) -> None:
    waits = [asyncio.create_task(save.wait_quietly()), asyncio.create_task(is_awaited.wait())]
    try:
        done, _ = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for wait in waits:
            wait.cancel()
    await asyncio.gather(*done)
    await save.finish()


def checkpoints_in(run_dir: Path) -> dict[int, Path]:
    """Returns a run's checkpoints by step, oldest first and unverified."""
    return {_step_of(folder): folder for folder in Checkpoints(run_dir, keep=1)._folders()}


def is_checkpoint(folder: Path) -> bool:
    return (folder / "policy").is_dir() and any(
        (folder / name).exists() for name in (_STATE_FILE, CHECKSUMS_FILE)
    )


def verified_state(folder: Path, part: str = "") -> RunState:
    """Returns a checkpoint's state, having verified all its files, or those in one subfolder."""
    if damage := _damage(folder, part):
        raise UserError(f"the checkpoint {folder} is damaged ({damage}); name an older one")
    return _read_state(folder)[0]


def _step_of(folder: Path) -> int:
    return int(folder.stem.removeprefix("step_"))


def _read_state(folder: Path) -> tuple[RunState, int]:
    """Returns the checkpoint's state and its format."""
    state = json.loads((folder / _STATE_FILE).read_bytes())
    if (version := state.pop("format_version")) > FORMAT_VERSION:
        raise UserError(
            f"{folder / _STATE_FILE} has format {version}, and this agentic_rl reads up to format "
            f"{FORMAT_VERSION}; upgrade it to resume"
        )
    return RunState(**state), version


def _stamp(folder: Path) -> _Stamp:
    """Returns a value that changes when any of the folder's files does."""
    files = ((file, file.stat()) for file in sorted(folder.rglob("*")) if file.is_file())
    return tuple((file, stat.st_size, stat.st_ctime_ns) for file, stat in files)


def _damage(folder: Path, part: str = "") -> str | None:
    """Says what is wrong with a checkpoint, or with its state and one of its subfolders."""
    try:
        return _verify(folder, part, _stamp(folder))
    except OSError as error:  # it may well be sound, so no step is given up for it
        raise UserError(f"cannot read the checkpoint {folder}: {error}") from error


@functools.lru_cache(maxsize=16)
def _verify(folder: Path, part: str, _stamp: _Stamp) -> str | None:
    """Returns the damage, if any. Cached, as a command asks more than once before it loads."""
    name = CHECKSUMS_FILE
    try:
        if has_checksums := (folder / CHECKSUMS_FILE).exists():
            listed = read_checksums(folder)
            wanted = {name: value for name, value in listed.items() if name.startswith(part)}
            if mismatch := first_mismatch(folder, {_STATE_FILE: listed[_STATE_FILE]} | wanted):
                return mismatch
        name = _STATE_FILE
        if _read_state(folder)[1] > 1:
            return None if has_checksums else f"{CHECKSUMS_FILE} is missing"
        for file in _files_of_format_1(folder, part):
            name = str(file.relative_to(folder))
            if file.suffix == ".json":
                json.loads(file.read_bytes())
            else:
                safe_open(file, framework="numpy")  # compares its header with its size
    except _MALFORMED as error:
        return f"{name} is {'missing' if isinstance(error, FileNotFoundError) else 'malformed'}"
    return None


def _files_of_format_1(folder: Path, part: str) -> Iterator[Path]:
    """Yields the files that a checkpoint without a list of them must have."""
    if (folder / "library").exists():
        yield folder / "library/experiences.json"
        return
    for role in [folder / "policy", *folder.glob("critic")]:
        kinds = ["adapters" if (role / "adapters").exists() else "weights", "exp_avg", "exp_avg_sq"]
        if not part:
            yield role / "adam.json"
        for tensors in [folder / part] if part else [role / kind for kind in kinds]:
            if (index := tensors / "model.safetensors.index.json").exists():
                yield index
                shards = json.loads(index.read_bytes())["weight_map"].values()
                yield from (tensors / shard for shard in sorted(set(shards)))
            else:
                yield tensors / "model.safetensors"
