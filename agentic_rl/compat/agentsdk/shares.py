"""Cutting a plugin's batch into shares of whole groups, which several workers run."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

from agentic_rl.core.loop import GroupRequest

# Takes a prompt's digest and a share's number. Of the shares that ask, it is true for only one.
Claim = Callable[[bytes, int], bool]


@dataclass(frozen=True)
class Share:
    """What a worker must know of the whole batch to sample as a single worker would."""

    seed: int  # the batch's
    number: int = 0
    count: int = 1
    claim: Claim | None = None

    def salt(self, prompt_digest: bytes) -> tuple[int, ...]:
        """Two tasks may open with one prompt. Without this, their shares would draw alike."""
        return (self.number,) if self.claim and not self.claim(prompt_digest, self.number) else ()


@dataclass(frozen=True, kw_only=True)
class SharedRequest(GroupRequest):
    share: Share
    position: int  # of its first member, in the whole batch


def share_of(request: GroupRequest) -> Share:
    """`request` is the first of those that a worker was given."""
    return request.share if isinstance(request, SharedRequest) else Share(request.seed)


def task_ids(requests: list[GroupRequest]) -> list[int]:
    """Each member's position in the whole batch."""
    ids: list[int] = []
    for request in requests:
        first = request.position if isinstance(request, SharedRequest) else len(ids)
        ids += range(first, first + request.size)
    return ids


def split(batch: list[GroupRequest], most: int, claim: Claim) -> list[dict[int, GroupRequest]]:
    """Returns up to `most` shares, each with its requests by their index in the batch."""
    if min(most, len(batch)) == 1:
        return [dict(enumerate(batch))]
    positions = [0, *accumulate(request.size for request in batch)]
    shares = [
        (Share(batch[0].seed, number, most, claim), own)
        for number, own in enumerate(_dealt(batch, most))
    ]
    return [
        {n: SharedRequest(**vars(batch[n]), share=share, position=positions[n]) for n in own}
        for share, own in shares
    ]


def _dealt(batch: list[GroupRequest], most: int) -> list[list[int]]:
    """Groups of one task stay together if they fit, as a worker counts a prompt's repeats."""
    by_task, fair = defaultdict(list), math.ceil(len(batch) / most)
    for index, request in enumerate(batch):
        by_task[repr(request.task)].append(index)
    lots = [same[n : n + fair] for same in by_task.values() for n in range(0, len(same), fair)]
    shares: list[list[int]] = [[] for _ in range(most)]
    for lot in sorted(lots, key=len, reverse=True):
        min(shares, key=len).extend(lot)
    return sorted(map(sorted, filter(None, shares)))
