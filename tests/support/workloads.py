"""Batches of true size, and what a trainer of that size would tell the driver."""

import numpy as np
import torch

from agentic_rl.batching.micro_batches import Sizing
from agentic_rl.batching.sorted_rows import Cost
from agentic_rl.core.batch import Batch, Columns, Row
from agentic_rl.core.parallelism import Parallelism
from agentic_rl.core.prefix import PrefixTree

QWEN_7B = Cost(token=6.53e9, pair=2 * 28 * 3584, action=152064 * 3584)


def sizing(layout=None, **changes):
    values = {
        "cost": Cost(1, 0, 0),
        "min_shared": 1,
        "is_padded": False,
        "is_in_lockstep": False,
        "budget": 16384,
        "is_users_budget": False,
        "capacity": 10**6,
        "recomputed_capacity": 10**7,
        "recompute": None,
    }
    return Sizing(layout or Parallelism(), **values | changes)


class Workload:
    """Rows of random ids under one system prompt."""

    def __init__(self, system=0, seed=0):
        self.random, self._tree, self._rows = np.random.default_rng(seed), PrefixTree(), []
        self._system = self._extend(self._tree.empty, system)

    def group(self, prompt, replies):
        task = self._extend(self._system, prompt)
        for length in replies:
            self._reply(task, length)
        return self

    def thinking_agent(self, turns, kept, thought):
        """Each turn adds `kept` tokens to the history, and samples `thought` that are dropped."""
        history = self._system
        for _ in range(turns):
            self._reply(history := self._extend(history, kept), thought)
        return self

    def batch(self):
        zeros = torch.zeros(sum(len(row.actions) for row in self._rows))
        return Batch(
            self._rows, Columns(episode=zeros.long(), turn=zeros.long(), temperature=zeros + 1)
        )

    def _extend(self, prefix, length):
        return self._tree.extend(prefix, self.random.integers(0, 150_000, length))

    def _reply(self, prompt, length):
        self._rows.append(Row(self._extend(prompt, length), prompt.length + np.arange(length)))
