"""Methods that learn from a teacher's log-probs for the policy's own tokens."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import ClassVar

import torch
from torch import Tensor

from agentic_rl.agents.text import TextCodec
from agentic_rl.algorithms.advantages import centred
from agentic_rl.batching.rows import to_batch
from agentic_rl.config.schema import Config
from agentic_rl.core.batch import Batch
from agentic_rl.core.episode import POLICY, Episode, Group, Task, Turn
from agentic_rl.core.loop import Learned, Metrics
from agentic_rl.core.model import REFERENCE, Roles
from agentic_rl.core.splicing import spliced
from agentic_rl.core.templates import filled
from agentic_rl.errors import UserError
from agentic_rl.methods.base import Experience, GradientMethod
from agentic_rl.models.config import ModelSpec

_MARK = "question"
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
        own = episode.without_routes().turns  # a teacher routes by itself
        turns = (self._hinted(t, hint, question) if t.parent is None else t for t in own)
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


class Distillation(GradientMethod):
    used_keys: ClassVar[tuple[str, ...]] = ("distillation.hint",)
    takes_plugins = False  # a hint goes into a prompt that the chat template made
    takes_roles = False  # and after the episode's one question

    @classmethod
    def conflicts(cls, config: Config) -> Iterator[str]:
        yield from super().conflicts(config)
        if not config.distillation.hint and not cls.uses("distillation.teachers"):
            yield f"{config.algorithm.name} needs distillation.hint"

    def check_tasks(self, tasks: Sequence[Task], place_of_row: Callable[[int], str]) -> None:
        if hint := self.config.distillation.hint:
            for row, task in enumerate(tasks):
                filled(hint, task, f"{place_of_row(row)}: distillation.hint")

    async def teachers_gain(self, experience: Experience, roles: Roles, teacher: str) -> Tensor:
        """Returns [action tokens]: the teacher's log-prob less the one that it was sampled with."""
        own = experience.batch.columns.sampler_logprobs
        if own.isnan().any():  # a plugin's tokens
            scored = (await roles.policy.score(experience.batch)).outputs.logprobs
            own = own.where(~own.isnan(), scored)
        return (await roles[teacher].score(self.hinted(experience))).outputs.logprobs - own

    def hinted(self, experience: Experience) -> Batch:
        """Returns the same replies, after the prompts that only a teacher sees."""
        if not (hint := self.config.distillation.hint):
            return experience.batch
        return to_batch(list(map(Hinter(self.chat_model.codec, hint), experience.episodes)))


class Opd(Distillation):
    """A token's advantage is the teacher's log-prob less the policy's (arXiv 2306.13649)."""

    default_keys = {"loss": "importance_sampling"}
    used_keys = ("distillation.hint", "distillation.teachers")
    uses_rewards = False
    takes_plugins = is_groupwise = True

    @classmethod
    def models(cls, config: Config) -> dict[str, ModelSpec]:
        teacher = config.distillation.teacher_spec()
        return super().models(config) | {teacher.key: teacher}  # stages may have several

    async def estimate(self, experience: Experience, roles: Roles) -> tuple[Tensor, Metrics]:
        gains = await self.teachers_gain(
            experience, roles, self.config.distillation.teacher_spec().key
        )
        return gains, {"distillation/kl": -float(gains.mean())}


class Opsd(Distillation):
    """The teacher is the starting model with a hint (arXiv 2601.18734).

    With the loss `jsd`, the trainer compares whole distributions, and every token counts alike.
    """

    default_keys = {"loss": "importance_sampling"}
    uses_rewards = False
    gives_teacher_rows = is_groupwise = True

    @classmethod
    def models(cls, config: Config) -> dict[str, ModelSpec]:
        return super().models(config) | {REFERENCE: ModelSpec()}

    @property
    def trains_greedy(self) -> bool:
        return self._is_jsd

    async def estimate(self, experience: Experience, roles: Roles) -> tuple[Tensor, Metrics]:
        if self._is_jsd:
            return torch.ones(len(experience.batch.columns.episode)), {}
        gains = await self.teachers_gain(experience, roles, REFERENCE)
        return gains, {"distillation/kl": -float(gains.mean())}

    async def learn(self, groups: list[Group], roles: Roles) -> Learned:
        learned = await super().learn(groups, roles)
        loss = learned.metrics.get("policy/loss", 0.0)
        return learned.with_metrics({"distillation/jsd": loss} if self._is_jsd else {})

    @property
    def _is_jsd(self) -> bool:
        return self.config.algorithm.loss == "jsd"

    def _for_update(self, experience: Experience) -> Batch:
        teacher_rows = self.hinted(experience).rows if self._is_jsd else None
        return replace(experience.batch, teacher_rows=teacher_rows)


class AgentOpsd(Distillation):
    """GRPO's advantage, shared among an episode's turns by what a hinted policy thinks of them."""

    default_keys = {"clip_high": 0.24}
    used_keys = tuple(
        f"distillation.{key}" for key in ("hint", "turn_decay", "turn_mix", "turn_bound")
    )
    needs_groups = is_groupwise = True
    needs_sampling_weights = True

    async def estimate(self, experience: Experience, roles: Roles) -> tuple[Tensor, Metrics]:
        gains = await self.teachers_gain(experience, roles, POLICY)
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

    def credit(self, advantage: float, prior: float, evidence: list[float]) -> Tensor:
        """Returns [turns]. A turn counts more if it moved the belief in success the right way."""
        keys = self.config.distillation
        carried = accumulate(evidence, lambda old, new: keys.turn_decay * old + new, initial=0.0)
        start = torch.tensor(prior, dtype=torch.float64).logit(_EPS)
        beliefs = (start + torch.tensor(list(carried), dtype=torch.float64)).sigmoid()
        shifts = beliefs.diff() * ((advantage > 0) - (advantage < 0))
        scores = (shifts - shifts.mean()) / (shifts.std(correction=0) + _EPS)
        return advantage * (1 + keys.turn_mix * keys.turn_bound * scores.clamp(-1, 1))


def _standardised(rewards: list[float]) -> list[float]:
    scale = float(torch.tensor(rewards, dtype=torch.float64).std(correction=0)) + _EPS
    return [advantage / scale for advantage in centred(rewards)]


def _success_rate(group: Group) -> float:
    """Returns the success rate by the agent's own rewards, before any penalty."""
    if not -_EPS <= min(group.rewards) <= max(group.rewards) <= 1 + _EPS:
        raise UserError(f"agent_opsd needs rewards from 0 to 1, and a group has {group.rewards}")
    return sum(group.rewards) / len(group.rewards)
