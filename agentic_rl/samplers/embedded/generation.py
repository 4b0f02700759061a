"""The state of one request while it is being answered."""

import numpy as np

from agentic_rl.core.sampling import SampleRequest
from agentic_rl.samplers.embedded.prefix_cache import ROOT
from agentic_rl.samplers.reply import GrowingReply, ReplyRules


class Generation(GrowingReply):
    def __init__(self, request: SampleRequest, rules: ReplyRules) -> None:
        super().__init__(request, rules)
        self.slots: list[int] = []  # in the cache, for the tokens read so far
        self.root = ROOT  # of the cache's tree that those are in
        self.pictures, self.banned = request.pictures, rules.banned
        self.noise = np.random.default_rng(request.seed)

    @property
    def is_read(self) -> bool:
        """Whether the model has seen every token, so that the next one can be chosen."""
        return len(self.slots) == len(self.tokens)
