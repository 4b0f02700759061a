"""Learning from given text, or from a teacher's opinion of the policy's own."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from agentic_rl.algorithms.experience import Experience
from agentic_rl.algorithms.method import GradientMethod
from agentic_rl.batching.rows import to_batch
from agentic_rl.core.algorithm import Learned, Metrics
from agentic_rl.core.batch import Batch
from agentic_rl.core.episode import Episode, Group
from agentic_rl.core.model import Model, Roles, TokenOutputs

Hint = Callable[[Episode], Episode]  # the same replies, after a prompt that only a teacher sees


class Sft(GradientMethod):
    """Every token counts alike."""

    loss_name = "sft/loss"
    trains_greedy = True

    async def estimate(self, experience: Experience, roles: Roles) -> tuple[Tensor, Metrics]:
        return torch.ones(len(experience.batch.columns.episode)), {}

    async def learn(self, groups: list[Group], roles: Roles) -> Learned:
        learned = await super().learn(groups, roles)
        return learned.with_metrics({self.loss_name: learned.metrics.get("policy/loss", 0.0)})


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
