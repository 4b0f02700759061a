"""The tokens that are allowed at each of several positions, as a device can apply them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

# Not -inf: a chunk of the vocabulary may have no allowed token, and entropy multiplies it by 0.
BANNED_LOGIT = -1e20


@dataclass(frozen=True)
class TokenMasks:
    """Each distinct mask is held once, as bits. A long thought needs only a few."""

    table: Tensor  # [masks, bytes]; the last byte stands for all the ids beyond the tokenizer's
    index: Tensor  # [positions]: each one's row of the table

    @classmethod
    def of(cls, masks: Iterable[bytes | None]) -> "TokenMasks":
        """Packs a `Matcher.mask` for each position, or None where every token is allowed."""
        rows: dict[bytes | None, int] = {None: 0}
        index, last, row = [], None, 0
        for mask in masks:
            if mask != last:  # comparing is far faster than hashing
                last, row = mask, rows.setdefault(mask, len(rows))
            index.append(row)
        table = np.zeros((len(rows), max(len(mask or b"") for mask in rows) + 1), np.uint8)
        for mask, row in rows.items():
            table[row] = 0xFF if mask is None else np.frombuffer(mask + b"\0", np.uint8)
        return cls(torch.from_numpy(table), torch.tensor(index, dtype=torch.long))

    def __getitem__(self, positions: Tensor) -> "TokenMasks":
        return replace(self, index=self.index[positions])

    def to(self, device: torch.device) -> "TokenMasks":
        return TokenMasks(self.table.to(device), self.index.to(device))

    def apply_(self, logits: Tensor, first_id: int = 0, banned: float = BANNED_LOGIT) -> Tensor:
        """Bans tokens in `logits` [positions, ids from `first_id` on], in place."""
        ids = torch.arange(first_id, first_id + logits.shape[1], device=logits.device)
        bits = self.table.new_tensor([1 << bit for bit in range(8)])[ids % 8]
        is_banned = (self.table[:, (ids // 8).clamp(max=self.table.shape[1] - 1)] & bits) == 0
        return logits.masked_fill_(is_banned[self.index], banned)
