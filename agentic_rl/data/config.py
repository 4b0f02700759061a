"""The config's `data` section."""

import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from agentic_rl.core.section import (
    IF_NO_EVAL,
    IF_NO_TASKS,
    Count,
    Encoding,
    ImportPath,
    Label,
    Names,
    NotAFlag,
    Resume,
    Section,
    Size,
    UnusedIf,
)
from agentic_rl.runtime.hub import Hub

USUAL_METRICS_COLUMN = "data_source"  # verl's
_TAKEN_NAMES = ("agent", "failed", "parts")  # other metrics stand under eval/NAME/
_FILE_ENDING = re.compile(r"(/[^/]*\*[^/]*|(\.[a-z]\w*)+)$")


def _checked_train(value: Any) -> Any:
    entries = [value] if isinstance(value, dict) and "path" in value else value
    if isinstance(entries, str):
        return entries
    if not isinstance(entries, list) or not entries or not all(map(_is_entry, entries)):
        raise ValueError(
            "should be a path, or a list of paths and of {path: ..., weight: a number above 0}"
        )
    return entries


def _is_entry(entry: Any) -> bool:
    keys = {"weight": 1} | (entry if isinstance(entry, dict) else {"path": entry})
    is_weight = type(keys["weight"]) in (int, float) and 0 < keys["weight"] < math.inf
    return keys.keys() == {"path", "weight"} and isinstance(keys.get("path"), str) and is_weight


def _checked_eval(value: Any) -> Any:
    if value is None or isinstance(value, str):
        return value
    paths = list(value.values()) if isinstance(value, dict) else value
    if not isinstance(paths, list) or not paths or not all(isinstance(p, str) for p in paths):
        raise ValueError("should be a path, a list of paths, or names with a path each")
    named = {str(name): path for name, path in value.items()} if isinstance(value, dict) else value
    if any(spec.name in ("", *_TAKEN_NAMES) for spec in set_specs(named)):
        raise ValueError(f"should give its sets other names than {', '.join(_TAKEN_NAMES)}")
    return named


TrainSets = Annotated[str | list[Any], BeforeValidator(_checked_train)]
_HeldOutSets = Annotated[str | list[str] | dict[str, str] | None, BeforeValidator(_checked_eval)]


class DataConfig(Section):
    train: Annotated[TrainSets, Names.TASKS, Resume.FIXED]
    eval: Annotated[_HeldOutSets, Names.TASKS, Resume.RESCORES_HELD_OUT] = None
    hub: Hub = "huggingface"
    encoding: Encoding | None = None
    shuffle: Annotated[bool, Resume.FIXED, IF_NO_TASKS] = True
    max_eval_tasks: Annotated[Size | None, IF_NO_EVAL] = None
    view: Literal["unchanged", "strings", "verl"] = "unchanged"
    metrics_by: Label | None = USUAL_METRICS_COLUMN
    prompt_column: Annotated[Label | None, IF_NO_TASKS] = "auto"
    skip_solved: Annotated[Count, IF_NO_TASKS] = 0
    solved_reward: Annotated[float, NotAFlag, UnusedIf("data.skip_solved", 0)] = 1.0
    sampler: Annotated[ImportPath | None, Names.CODE, IF_NO_TASKS] = None

    def conflicts(self) -> Iterator[str]:
        if self.skip_solved and self.sampler:
            yield "data.skip_solved is itself a task sampler, so it cannot go with data.sampler"


@dataclass(frozen=True)
class SetSpec:
    source: str  # a file, a folder, a glob or a hub name
    name: str | None = None  # in metrics; a lone path has none
    weight: float | None = None  # None if no set has one


def set_specs(value: str | list[Any] | dict[str, str] | None) -> list[SetSpec]:
    """Returns the data sets that a value of `data.train` or `data.eval` names."""
    if not value:
        return []
    if isinstance(value, str):
        return [SetSpec(value)]
    if isinstance(value, dict):
        return [SetSpec(path, name) for name, path in value.items()]
    entries = [entry if isinstance(entry, dict) else {"path": entry} for entry in value]
    usual = 1 if any("weight" in entry for entry in entries) else None
    named = zip(entries, _names([entry["path"] for entry in entries]), strict=True)
    return [SetSpec(entry["path"], name, entry.get("weight", usual)) for entry, name in named]


def _names(sources: list[str]) -> list[str]:
    """The sets' file names, or as many folders above them as tell them apart."""
    parts = [_FILE_ENDING.sub("", source).split(os.sep) for source in sources]  # noqa: PTH206
    for depth in range(1, max(map(len, parts)) + 1):
        if len(set(names := ["/".join(own[-depth:]) for own in parts])) == len(parts):
            return names
    return [f"{own[-1]}_{number}" for number, own in enumerate(parts, start=1)]
