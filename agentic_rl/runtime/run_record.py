"""`run.json`: what a run was trained from, and what has changed since it began."""

import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field

from agentic_rl.errors import UserError
from agentic_rl.runtime.files import write_json

# The second is a copy, as no other file can tell whether a resume has the same inputs.
RECORD_FILES = ("run.json", ".run.json.copy")
FORMAT_VERSION = 1
_SIGNS_OF_TRAINING = ("advantages/step_*", "checkpoints/step_*", "export", "feedback.db")
TRAINING_SCORE, HELD_OUT_SCORE = "reward/mean", "eval/reward"

Part = Literal[
    "weights",
    "tokenizer",
    "config.json",
    "template",
    "code",
    "tasks",
    "held-out tasks",
    "episodes",
    "lessons",
]


class Fingerprint(BaseModel):
    """A digest of one part of what a config key names. It does not depend on where that is."""

    key: str
    part: Part
    digest: str
    source: str = ""  # the path or hub name
    revision: str | None = None  # the hub's commit
    revisions: dict[str, str] = {}  # the same for each data set, by hub name
    count: int | None = None  # of tasks or files
    # Of as many of the first ones as the run had before, which tells appending from editing.
    earlier_digest: str | None = Field(default=None, exclude=True)


class Change(BaseModel):
    after_step: int
    what: str


class Tasks(BaseModel):
    """A run's tasks as the checkpoint of `step` knew them."""

    step: int
    inputs: list[Fingerprint]
    appended: dict[int, list[tuple[int, int]]]


class PlacementChoice(BaseModel):
    """What `cluster.placement: auto` chose."""

    values: dict[str, Any]  # by dotted key
    devices: str  # that were timed
    why: str


class RunRecord(BaseModel):
    format_version: int = FORMAT_VERSION
    dir: str = ""  # where the run was when this was written
    inputs: list[Fingerprint] = []
    settings: dict[str, Any] = {}  # those that no resume may change
    defaults: dict[str, Any] = {}  # of the version that began the run
    # For each stage: the positions at which tasks were appended, each with the count before.
    appended: dict[int, list[tuple[int, int]]] = {}
    before_append: Tasks | None = None
    changes: list[Change] = []
    # For each score: the steps from which it was measured in a new way.
    rescored_from: dict[str, list[int]] = {}
    held_out_scoring: int = 0  # how often that has changed, even for steps that then ran again
    exported_step: int | None = None
    dtype: str | None = None  # of the export, which `model.dtype: auto` leaves to the device
    first_step: int = 0  # of the checkpoint that `run.start_from` named
    placement: PlacementChoice | None = None

    def input(self, key: str, part: Part) -> Fingerprint | None:
        return next((own for own in self.inputs if (own.key, own.part) == (key, part)), None)

    def as_of(self, step: int) -> "RunRecord":
        """The record without tasks appended after this checkpoint, so that they can be mended."""
        old = self.before_append
        if not old or old.step != step or (self.exported_step or 0) > step:
            return self
        inputs = {(own.key, own.part): own for own in (*self.inputs, *old.inputs)}
        update = {"inputs": list(inputs.values()), "appended": old.appended}
        return self.model_copy(update=update) if old.inputs else self

    def comparable_from(self, score: str) -> int:
        """The first step whose score may be compared with the newest."""
        return max(self.rescored_from.get(score, []), default=0)


def read_record(run_dir: Path) -> RunRecord:
    """The run's record. It is empty if there is no sound one, as in the first release's runs."""
    for file in (run_dir / name for name in RECORD_FILES):
        try:
            keys = json.loads(file.read_bytes())
            if (version := keys["format_version"]) > FORMAT_VERSION:
                raise UserError(f"{file} has format {version}; upgrade agentic_rl to use it")
            return RunRecord.model_validate(keys)
        except (FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError):
            continue
        except OSError as error:
            raise UserError(f"{file} cannot be read: {error.strerror}") from error
    return RunRecord()


def write_record(run_dir: Path, record: RunRecord) -> None:
    for name in RECORD_FILES:
        write_json(run_dir / name, record.model_dump(mode="json"))


def has_trained(run_dir: Path) -> bool:
    return any(any(run_dir.glob(name)) for name in _SIGNS_OF_TRAINING)


def recorded_revision(run_dir: Path, hub_name: str) -> str | None:
    """The commit of a hub's model or data set that the run began with, once it has trained."""
    if not has_trained(run_dir):
        return None
    known = ({own.source: own.revision, **own.revisions} for own in read_record(run_dir).inputs)
    return next(filter(None, (revisions.get(hub_name) for revisions in known)), None)
