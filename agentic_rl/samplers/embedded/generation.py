"""The state of one request while it is being answered."""

from collections.abc import Callable

import numpy as np

from agentic_rl.core.sampling import FinishReason, Sample, SampleRequest


class Generation:
    def __init__(self, request: SampleRequest, context_tokens: int) -> None:
        self.settings = request.settings
        self.urgent = request.urgent
        self.prompt_length = len(request.prompt_ids)
        self.max_length = min(self.prompt_length + self.settings.max_new_tokens, context_tokens)
        self.tokens = list(request.prompt_ids)
        self.slots: list[int] = []  # in the cache, for the tokens read so far
        self.logprobs: list[float] = []
        self.versions: dict[int, int] = {}  # of the weights -> the first token they chose
        self.finish_reason: FinishReason | None = None
        self.noise = np.random.default_rng(request.seed)

    @property
    def sampled_ids(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def may_stop(self) -> bool:
        return len(self.logprobs) >= self.settings.min_new_tokens

    @property
    def is_read(self) -> bool:
        """Whether the model has seen every token, so that the next one can be chosen."""
        return len(self.slots) == len(self.tokens)

    def append(
        self, token: int, logprob: float, ends: frozenset[int], decode: Callable[[list[int]], str]
    ) -> None:
        self.tokens.append(token)
        self.logprobs.append(logprob)
        if token in ends or (self.may_stop and self._wrote_stop_string(decode)):
            self.finish_reason = "stop"
        elif len(self.tokens) >= self.max_length:
            self.finish_reason = "length"

    def result(self) -> Sample:
        assert self.finish_reason
        (_, version), *changes = ((first, version) for version, first in self.versions.items())
        return Sample(self.sampled_ids, self.logprobs, self.finish_reason, version, tuple(changes))

    def _wrote_stop_string(self, decode: Callable[[list[int]], str]) -> bool:
        # A token holds at least one byte; one more guards against a decoder's leading-space rule.
        return any(
            stop in decode(self.sampled_ids[-len(stop.encode()) - 1 :])
            for stop in self.settings.stop
        )
