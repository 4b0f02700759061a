"""Dealing a batch's micro-batches to data-parallel ranks."""

import math
from dataclasses import replace
from itertools import pairwise

import numpy as np
import torch

from agentic_rl.batching.forest import build_forest
from agentic_rl.batching.micro_batches import MicroBatch, SortedRows
from agentic_rl.core.batch import Batch, Row
from agentic_rl.core.parallelism import Parallelism


def deal(
    batch: Batch, token_budget: int, min_shared: int | None, parallelism: Parallelism, rank: int
) -> list[MicroBatch]:
    """This rank's micro-batches. All ranks get equally many, with about equal tokens."""
    shares = [
        # A pipeline's stages idle unless there is a micro-batch for each of them.
        rows.split(min(token_budget, math.ceil(rows.tokens / parallelism.pipeline)))
        for rows in _balanced(SortedRows.of(batch, min_shared), parallelism.data)
    ]
    # Experts on other ranks wait for every pass, and virtual stages take them in whole rounds.
    count = max(map(len, shares))
    count += -count % (parallelism.pipeline if parallelism.virtual_pipeline > 1 else 1)
    own = [MicroBatch.of(batch, rows, min_shared) for rows in shares[rank]]
    own += [_filler(batch)] * (count - len(own))
    multiple = parallelism.tensor if parallelism.sequence else 1
    return [replace(one, forest=one.forest.padded(multiple)) for one in own]


def _balanced(rows: SortedRows, ranks: int) -> list[SortedRows]:
    """For each rank, a run of neighbouring rows, so that few prefixes are computed twice."""
    own = np.subtract(rows.lengths, rows.shared)
    middles = own.cumsum() - own / 2
    cuts = np.searchsorted(middles, own.sum() * np.arange(1, ranks) / ranks)
    return [rows[start:stop] for start, stop in pairwise([0, *cuts, len(own)])]


def _filler(batch: Batch) -> MicroBatch:
    """One token that predicts nothing."""
    forest = build_forest([Row(np.zeros(2, np.int64), np.ones(1, np.int64))], None)
    nothing = torch.empty(0, dtype=torch.long)
    forest = replace(forest, predictors=nothing, targets=nothing)
    return MicroBatch(forest, nothing, batch.columns[nothing])
