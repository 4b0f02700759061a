"""Made-up batches with the shape of real ones."""

from dataclasses import fields

import numpy as np
import torch

from agentic_rl.batching.tree import PrefixTree
from agentic_rl.core.batch import Batch, Columns, Row

_INDEX_COLUMNS = ("episode", "turn", "sampler_version")


def groups(count: int, size: int, prompt_tokens: int, reply_tokens: int) -> list[Row]:
    return groups_of([(size, prompt_tokens, reply_tokens)] * count)


def groups_of(shapes: list[tuple[int, int, int]]) -> list[Row]:
    """Groups of rows that share a prompt. Each group's first row trains on the prompt too.

    A shape is the number of rows, the tokens of the prompt, and those of a reply.
    """
    tree, rows = PrefixTree(), []
    for group, (size, prompt_tokens, reply_tokens) in enumerate(shapes):
        prompt = tree.extend(tree.empty, np.full(prompt_tokens, group))
        for member in range(size):
            path = tree.extend(prompt, np.full(reply_tokens, member))
            rows.append(Row(path, np.arange(prompt_tokens if member else 1, path.length)))
    return rows


def as_batch(rows: list[Row], *, with_teacher: bool = False) -> Batch:
    """With every column that a loss may read."""
    actions = sum(len(row.actions) for row in rows)
    index, number = torch.zeros(actions, dtype=torch.long), torch.ones(actions)
    columns = {f.name: index if f.name in _INDEX_COLUMNS else number for f in fields(Columns)}
    return Batch(rows, Columns(**columns), rows if with_teacher else None)
