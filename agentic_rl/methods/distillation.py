"""Methods that learn from a teacher's log-probs for the policy's own tokens."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from agentic_rl.agents.text import TextCodec
from agentic_rl.algorithms.advantages import centred
from agentic_rl.batching.rows import to_batch
from agentic_rl.core.batch import Batch
from agentic_rl.core.episode import Episode, Group, Turn
from agentic_rl.core.loop import Metrics
from agentic_rl.core.model import Model, Roles, TokenOutputs
from agentic_rl.core.splicing import spliced
from agentic_rl.core.templates import filled
from agentic_rl.errors import UserError
from agentic_rl.methods.base import Experience, GradientMethod
from agentic_rl.methods.sft.method import Sft

_MARK = "question"
Hint = Callable[[Episode], Episode]  # the same replies, after a prompt that only a teacher sees
_EPS = 1e-4


@dataclass(frozen=True)
class Hinter:
    """Adds the hint to the end of the episode's first question, in every branch.

    A branch that lacks that question gets it after its own.
    """

    codec: TextCodec
    template: str

    def __call__(self, episode: Episode) -> Episode:
        text = filled(self.template, episode.task, "distillation.hint")
        hint = self.codec.encode(self.codec.escape(f"\n\n{text}"), continues=True)
        first = list(episode.turns[0].context_ids)
        question = first[: self._cut(first)]
        turns = (self._hinted(t, hint, question) if t.parent is None else t for t in episode.turns)
        return replace(episode, turns=spliced(turns))

    def _hinted(self, turn: Turn, hint: list[int], question: list[int]) -> Turn:
        ids = list(turn.context_ids)
        cut = len(question) if ids[: len(question)] == question else self._cut(ids)
        return replace(turn, context_ids=ids[:cut] + hint + ids[cut:])

    def _cut(self, ids: list[int]) -> int:
        """Where the text of a prompt's last message ends."""
        cut = len(ids) - len(self._closing)
        if ids[cut:] != self._closing:
            raise UserError(
                "distillation.hint needs a first prompt that ends with a user's message"
            )
        return cut

    @cached_property
    def _closing(self) -> list[int]:
        """What the chat template puts between a user's text and the reply."""
        text = self.codec.render([{"role": "user", "content": _MARK}], None)
        return self.codec.encode(text.rpartition(_MARK)[2], continues=True)


@dataclass(kw_only=True)
class Opd(GradientMethod):
    """A token is as good as the teacher finds it likelier than the policy did (arXiv 2306.13649).

    With the starting model as teacher and a hint, this is OPSD (arXiv 2601.18734).
    """

    teacher: str | None = None  # None for the starting model
    hint: Hint | None = None

    async def estimate(self, experience: Experience, roles: Roles) -> tuple[Tensor, Metrics]:
        teacher = roles.teachers[self.teacher] if self.teacher else roles.reference
        assert teacher
        advantages = await teachers_gain(experience, teacher, self.hint, roles)
        return advantages, {"distillation/kl": -float(advantages.mean())}


@dataclass(kw_only=True)
class FullVocabularyOpsd(Sft):
    """The trainer compares whole distributions with the hinted starting model's."""

    hint: Hint
    loss_name = "distillation/jsd"

    def _for_update(self, experience: Experience) -> Batch:
        return replace(experience.batch, teacher_rows=_as_seen(experience, self.hint).rows)


async def teachers_gain(
    experience: Experience, teacher: Model[TokenOutputs], hint: Hint | None, roles: Roles
) -> Tensor:
    """For each action token, the teacher's log-prob less the one that it was sampled with."""
    own = experience.batch.columns.sampler_logprobs
    if own.isnan().any():  # a plugin's tokens
        own = own.where(~own.isnan(), (await roles.policy.score(experience.batch)).outputs.logprobs)
    return (await teacher.score(_as_seen(experience, hint))).outputs.logprobs - own


def _as_seen(experience: Experience, hint: Hint | None) -> Batch:
    return to_batch(list(map(hint, experience.episodes))) if hint else experience.batch


@dataclass(frozen=True)
class TurnCredit:
    decay: float = 0.95
    mix: float = 0.5
    bound: float = 0.2

    def __call__(self, advantage: float, prior: float, evidence: list[float]) -> Tensor:
        """A turn counts for more if it moved the belief in success the way that things ended."""
        carried = accumulate(evidence, lambda so_far, new: self.decay * so_far + new, initial=0.0)
        start = torch.tensor(prior, dtype=torch.float64).logit(_EPS)
        beliefs = (start + torch.tensor(list(carried), dtype=torch.float64)).sigmoid()
        shifts = beliefs.diff() * ((advantage > 0) - (advantage < 0))
        scores = (shifts - shifts.mean()) / (shifts.std(correction=0) + _EPS)
        return advantage * (1 + self.mix * self.bound * scores.clamp(-1, 1))


@dataclass(kw_only=True)
class AgentOpsd(GradientMethod):
    hint: Hint
    credit: TurnCredit

    async def estimate(self, experience: Experience, roles: Roles) -> tuple[Tensor, Metrics]:
        gains = await teachers_gain(experience, roles.policy, self.hint, roles)
        columns = experience.batch.columns
        advantages = experience.by_group(_standardised)
        priors = [_success_rate(group) for group in experience.groups for _ in group.episodes]
        lengths = columns.episode.bincount().tolist()
        # Numbered without the untrained turns, which would count as turns without evidence.
        turns = (own.unique(return_inverse=True)[1] for own in columns.turn.split(lengths))
        episodes = zip(advantages, priors, turns, gains.split(lengths), strict=True)
        parts = [
            self.credit(float(advantage), float(prior), turn.bincount(gain).tolist())[turn]
            for advantage, prior, turn, gain in episodes
        ]
        return torch.cat(parts), {"distillation/kl": -float(gains.mean())}


def _standardised(rewards: list[float]) -> list[float]:
    scale = float(torch.tensor(rewards, dtype=torch.float64).std(correction=0)) + _EPS
    return [advantage / scale for advantage in centred(rewards)]


def _success_rate(group: Group) -> float:
    """By the agent's own rewards, before any penalty."""
    if not -_EPS <= min(group.rewards) <= max(group.rewards) <= 1 + _EPS:
        raise UserError(f"agent_opsd needs rewards from 0 to 1, and a group has {group.rewards}")
    return sum(group.rewards) / len(group.rewards)
