"""The masks under which a micro-batch was sampled. They are too large to send, so are made anew."""

from collections.abc import Iterator, Sequence
from itertools import repeat

import torch

from agentic_rl.core.batch import Row
from agentic_rl.core.grammar import Grammars, Matcher
from agentic_rl.core.token_masks import TokenMasks


def action_masks(
    rows: Sequence[Row], grammars: Grammars, device: torch.device
) -> TokenMasks | None:
    """A mask for each action token, row after row, or None if no reply had a schema."""
    if not any(row.constrained for row in rows):
        return None
    return TokenMasks.of(mask for row in rows for mask in _of_row(row, grammars)).to(device)


def _of_row(row: Row, grammars: Grammars) -> Iterator[bytes | None]:
    targets, done = row.targets.tolist(), 0
    for start, stop, constraint in row.constrained:
        yield from repeat(None, start - done)
        yield from _of_reply(targets[start:stop], grammars.matcher(constraint))
        done = stop
    yield from repeat(None, len(targets) - done)


def _of_reply(ids: list[int], matcher: Matcher) -> Iterator[bytes]:
    for id in ids:
        mask = matcher.mask()
        if id // 8 >= len(mask) or not mask[id // 8] >> id % 8 & 1:
            raise ValueError(
                f"a reply has the token {id} where its schema forbids it, so it was not sampled "
                f"under that schema with this tokenizer. {matcher.problem}".strip()
            )
        yield mask
        matcher.advance([id])
