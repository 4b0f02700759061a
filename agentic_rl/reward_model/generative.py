"""A reward model that writes a verdict by a rubric, on the same engine as the policy's sampler."""

import asyncio

from agentic_rl.agents.dialogue import ContextFullError
from agentic_rl.core.episode import Failure
from agentic_rl.core.sampling import SamplingSettings
from agentic_rl.reward_model.model import NAME, Case, RewardModelSettings, Score
from agentic_rl.rewards.judge import grading_messages, read_score
from agentic_rl.samplers.backend import HostedSampler

_TEMPERATURES = (0.0, 0.7)  # of each attempt; a greedy verdict can go round in circles


class GenerativeModel:
    """A `RewardModel`. Its engine batches the verdicts, which share the rubric as their prefix."""

    def __init__(self, settings: RewardModelSettings, sampler: HostedSampler) -> None:
        self._config, self._model = settings.config, settings.text.open(settings.folder, sampler)
        self.sleep, self.wake, self.close = sampler.sleep, sampler.wake, sampler.close
        self._sampler = sampler

    @property
    def is_dead(self) -> bool:
        return self._sampler.is_dead

    async def score(self, cases: list[Case]) -> list[Score]:
        """Equal cases get one verdict, as two could differ by rounding."""
        distinct = {repr(case): case for case in cases}
        scores = await asyncio.gather(*map(self._score, distinct.values()))
        by_text = dict(zip(distinct, scores, strict=True))
        return [by_text[repr(case)] for case in cases]

    async def _score(self, case: Case) -> Score:
        material = {"conversation": case.messages}
        material |= {} if case.reference is None else {"reference answer": case.reference}
        messages = grading_messages(self._config.rubric or "", material)
        for temperature in _TEMPERATURES:
            settings = SamplingSettings(self._config.max_new_tokens, temperature=temperature)
            try:
                reply = (await self._model.dialogue(0, 0).reply(messages, [], settings)).reply
            except ContextFullError:
                return Failure(NAME, "the conversation does not fit in the reward model's context")
            if reply.finish_reason == "stop" and (score := read_score(reply.text)) is not None:
                return score
        cut = " within reward_model.max_new_tokens" * (reply.finish_reason == "length")
        return Failure(NAME, f"the reward model gave no score{cut}: {reply.raw_text[-200:]!r}")
