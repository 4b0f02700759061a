"""Rows side by side, for a model that can neither branch nor tell packed rows apart."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from agentic_rl.batching.forest import join, row_inputs
from agentic_rl.core.batch import Batch, Row
from agentic_rl.core.picture import Picture


@dataclass(frozen=True)
class Block:
    """Padded on the right, where a causal model needs no mask to ignore it."""

    tokens: Tensor  # [rows, length]
    predictors: Tensor  # in the flattened tokens
    targets: Tensor
    column_index: Tensor
    pictures: tuple[Picture, ...] = ()


def deal_blocks(batch: Batch, token_budget: int, ranks: int) -> list[list[Block]]:
    """Equally many for each rank. A row with pictures has a block of its own."""
    lengths = [len(row_inputs(row)) for row in batch.rows]
    runs = [[index] for index, row in enumerate(batch.rows) if row.pictures]
    plain = [index for index, row in enumerate(batch.rows) if not row.pictures]
    plain.sort(key=lengths.__getitem__, reverse=True)  # a block's first row sets its width
    rows_per_rank = math.ceil(len(plain) / ranks)
    while plain:
        count = max(1, min(token_budget // lengths[plain[0]], rows_per_rank))
        runs.append(plain[:count])
        del plain[:count]
    blocks = [_block([batch.rows[i] for i in run], batch.column_index(run)) for run in runs]
    blocks += [_filler()] * (-len(blocks) % ranks)
    return [blocks[rank::ranks] for rank in range(ranks)]


def _block(rows: list[Row], column_index: Tensor) -> Block:
    inputs = [torch.tensor(row_inputs(row)) for row in rows]
    tokens = pad_sequence(inputs, batch_first=True)
    predictors = [n * tokens.shape[1] + row.actions - 1 for n, row in enumerate(rows)]
    targets = [row.tokens[row.actions] for row in rows]
    return Block(tokens, join(predictors), join(targets), column_index, rows[0].pictures)


def _filler() -> Block:
    nothing = torch.empty(0, dtype=torch.long)
    return Block(torch.zeros(1, 2, dtype=torch.long), nothing, nothing, nothing)
