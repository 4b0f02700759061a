"""Dealing a batch's micro-batches to data-parallel ranks."""

from dataclasses import replace

import numpy as np
import torch

from agentic_rl.batching.forest import build_forest, dictionary_order, row_inputs, shared_lengths
from agentic_rl.batching.micro_batches import MicroBatch, split
from agentic_rl.core.batch import Batch, Row
from agentic_rl.core.parallelism import Parallelism


def deal(
    batch: Batch, token_budget: int, min_shared: int | None, parallelism: Parallelism
) -> list[list[MicroBatch]]:
    """For each rank, about as many tokens in exactly as many micro-batches."""
    shares = []
    for rows, tokens in _balanced_rows(batch, min_shared, parallelism.data):
        # A pipeline's stages idle unless there is a micro-batch for each of them.
        budget = min(token_budget, -(-tokens // parallelism.pipeline))
        index = batch.column_index(rows)
        micro_batches = split(batch.select(rows), budget, min_shared)
        shares.append([replace(m, column_index=index[m.column_index]) for m in micro_batches])
    # Experts on other ranks wait for every pass, and virtual stages take them in whole rounds.
    count = max(map(len, shares))
    count += -count % (parallelism.pipeline if parallelism.virtual_pipeline > 1 else 1)
    multiple = parallelism.tensor if parallelism.sequence else 1
    filled = (share + [_filler()] * (count - len(share)) for share in shares)
    return [[replace(m, forest=m.forest.padded(multiple)) for m in share] for share in filled]


def _balanced_rows(batch: Batch, min_shared: int | None, ranks: int) -> list[tuple[list[int], int]]:
    """Runs of rows in dictionary order, so that few prefixes are split, and each run's tokens."""
    order = dictionary_order(batch.rows)
    rows = [batch.rows[index] for index in order]
    lengths = np.array([len(row_inputs(row)) for row in rows], np.int64)
    own = lengths - np.array(shared_lengths(rows, min_shared), np.int64)
    middles = own.cumsum() - own / 2
    cuts = np.searchsorted(middles, own.sum() * np.arange(1, ranks) / ranks)
    return [
        ([order[i] for i in run], int(lengths[run[:1]].sum() + own[run[1:]].sum()))
        for run in np.split(np.arange(len(rows)), cuts)
    ]


def _filler() -> MicroBatch:
    """One token that predicts nothing."""
    forest = build_forest([Row(np.zeros(2, np.int64), np.ones(1, np.int64))], None)
    nothing = torch.empty(0, dtype=torch.long)
    return MicroBatch(replace(forest, predictors=nothing, targets=nothing), nothing)
