"""Tasks from MindSpeed-RL's tokenized data sets, which have a pair of files for each column."""

import glob
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from agentic_rl.core.episode import Task
from agentic_rl.core.errors import UserError
from agentic_rl.data.indexed import IndexedSequences

_USER_TURN = re.compile(r"<\|im_start\|>user\n(.*?)<\|im_end\|>", re.DOTALL)


def index_file(prefix: Path, column: str) -> Path:
    return prefix.with_name(f"{prefix.name}_packed_{column}_document.idx")


def column_files(prefix: Path) -> list[Path]:
    """Empty unless `prefix` names such a data set."""
    return sorted(prefix.parent.glob(f"{glob.escape(prefix.name)}_packed_*_document.*"))


class TokenizedTasks(Sequence[Task]):
    """`question` is the prompt's last user turn, and `ground_truth` the labels, both as text."""

    def __init__(self, prefix: Path, tokenizer: Any, max_prompt_tokens: int | None) -> None:
        stems = (file.stem.removeprefix(f"{prefix.name}_packed_") for file in column_files(prefix))
        names = {"input_ids", *(stem.removesuffix("_document") for stem in stems)}
        self._columns = {n: IndexedSequences(index_file(prefix, n)) for n in sorted(names)}
        self._decode = tokenizer.decode
        lengths = self._columns["input_ids"].lengths
        for name, column in self._columns.items():
            column.require_below(len(tokenizer))
            if len(column) != len(lengths):
                raise UserError(
                    f"{index_file(prefix, name)} has {len(column)} rows, and input_ids has "
                    f"{len(lengths)}: they are not from the same data set"
                )
        self._rows = np.flatnonzero(lengths < (max_prompt_tokens or np.inf))
        self._left_out = len(lengths) - len(self._rows)
        if not len(self._rows):
            raise UserError(f"{prefix} holds no tasks; {self._left_out} were too long")

    def doubts(self) -> list[str]:
        """What the user should know before training on these."""
        first = self._decode(self._columns["input_ids"][self._rows[0]])
        doubts = []
        if self._left_out:
            doubts.append(f"{self._left_out} prompt(s) reach rollout.max_prompt_tokens; left out")
        if "labels" not in self._columns:
            doubts.append("there are no labels, so a task has no ground_truth")
        if not _USER_TURN.search(first):
            doubts.append(
                f"the first prompt is not ChatML; is this its tokenizer? It reads {first!r:.120}"
            )
        return doubts

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: Any) -> Any:
        columns = ((n, c) for n, c in self._columns.items() if n != "attention_mask")
        texts = {name: self._decode(column[self._rows[index]]) for name, column in columns}
        prompt = texts.pop("input_ids")
        task = {"question": (_USER_TURN.findall(prompt) or [prompt])[-1].strip()}
        if "labels" in texts:
            task["ground_truth"] = texts.pop("labels")
        return task | texts
