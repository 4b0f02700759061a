"""One step's questions to the model: summaries, critiques, and the update of the library."""

import asyncio
import json
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from agentic_rl.agents.dialogue import ApiDownError, ChatModel, ContextFullError, RefusedCallError
from agentic_rl.agents.library import Lessons
from agentic_rl.core.episode import Episode, Group, Message
from agentic_rl.core.rewards import rewards_differ
from agentic_rl.core.sampling import SamplingSettings
from agentic_rl.errors import UserError
from agentic_rl.methods.training_free import prompts
from agentic_rl.methods.training_free.config import LibraryConfig
from agentic_rl.methods.training_free.edits import (
    Edit,
    MalformedReplyError,
    last_block,
    parse_edits,
)
from agentic_rl.runtime.seeds import derive_seed

_Result = TypeVar("_Result")


class Opinion(NamedTuple):
    text: str
    tokens: int  # read and written
    flaw: str | None = None  # why it is not a whole reply
    is_refused: bool = False  # by the API


@dataclass(frozen=True)
class Reviewer:
    """The model, without its library."""

    chat_model: ChatModel
    settings: SamplingSettings

    async def __call__(self, messages: list[Message], seed: int) -> Opinion:
        try:
            exchange = await self.chat_model.dialogue(seed, seed).reply(messages, [], self.settings)
        except (ContextFullError, RefusedCallError) as error:
            return Opinion("", 0, str(error), isinstance(error, RefusedCallError))
        except ApiDownError as error:  # skipping would make the library depend on the outage
            raise UserError(f"{error}; the same command resumes") from error
        is_cut = exchange.reply.finish_reason == "length"
        tokens = exchange.prompt_tokens + exchange.sampled_tokens
        flaw = "it was cut off at library.max_new_tokens" if is_cut else None
        return Opinion(exchange.reply.text, tokens, flaw)


@dataclass(frozen=True)
class Critique:
    group: Group
    summaries: list[str | None]  # of its graded episodes; None where one was skipped
    edits: list[Edit] | None


@dataclass
class Stages:
    reviewer: Reviewer
    settings: LibraryConfig
    lessons: Lessons
    seed: int
    counts: Counter[str] = field(default_factory=Counter, init=False)
    last_flaw: str | None = field(default=None, init=False)  # of a question that was given up

    def is_instructive(self, episodes: list[Episode], group: Group) -> bool:
        """Better and worse attempts, unless there can be no such thing."""
        if not self.settings.graded or len(group.episodes) == 1:
            return bool(episodes)
        return rewards_differ(Group(episodes).rewards)

    async def critique(self, group: Group) -> Critique:
        first = group.episodes[0]
        members = ((n, e) for n, e in enumerate(group.episodes) if not e.failure)
        summaries = await all_of(self._summary(episode, member) for member, episode in members)
        told = [pair for pair in zip(group.graded, summaries, strict=True) if pair[1]]
        if not self.is_instructive([episode for episode, _ in told], group):
            return Critique(group, summaries, None)
        attempts = [{"summary": summary, **self._grade(episode)} for episode, summary in told]
        material = {"task": first.task, "attempts": attempts, "library": self.lessons}
        most = self.settings.max_edits
        edits = await self._edits(prompts.CRITIQUE, material, most, ("critique", first.group))
        return Critique(group, summaries, edits)

    async def update(self, proposals: list[Edit]) -> list[Edit] | None:
        material = {"library": self.lessons, "proposals": list(map(str, proposals))}
        most = len(proposals) + len(self.lessons)
        return await self._edits(prompts.BATCH_UPDATE, material, most, ("update",))

    async def _summary(self, episode: Episode, member: int) -> str | None:
        instructions = prompts.SUMMARY.format(focus=prompts.FOCUS[self.settings.domain])
        material = {"task": episode.task, "attempt": episode.messages, **self._grade(episode)}
        return await self._ask(
            instructions, material, _summary_in, ("summary", episode.group, member)
        )

    def _grade(self, episode: Episode) -> dict[str, Any]:
        return {"reward": episode.reward} if self.settings.graded else {}

    async def _edits(
        self, template: str, material: dict[str, Any], most: int, place: tuple[Any, ...]
    ) -> list[Edit] | None:
        max_words, focus = self.settings.max_words, prompts.FOCUS[self.settings.domain]
        return await self._ask(
            template.format(focus=focus, most=most, max_words=max_words),
            material,
            lambda reply: parse_edits(reply, self.lessons, most, max_words),
            place,
        )

    async def _ask(
        self,
        instructions: str,
        material: dict[str, Any],
        read: Callable[[str], _Result],
        place: tuple[Any, ...],
    ) -> _Result | None:
        user, flaw = json.dumps(material, ensure_ascii=False, default=str), None
        for attempt in range(1 + self.settings.retries):
            system = instructions + (prompts.AGAIN.format(reason=flaw) if flaw else "")
            messages = [{"role": "system", "content": system}, {"role": "user", "content": user}]
            opinion = await self.reviewer(messages, derive_seed(self.seed, *place, attempt))
            self.counts.update(tokens=opinion.tokens, retried=bool(attempt))
            self.counts["refused" if opinion.is_refused else "answered"] += 1
            try:
                if not (flaw := opinion.flaw):
                    return read(opinion.text)
            except MalformedReplyError as error:
                flaw = str(error)
        self.counts["skipped"] += 1
        self.last_flaw = f"{place[0]}: {flaw}"
        return None


def _summary_in(reply: str) -> str:
    if not (summary := last_block(reply, "summary")):
        raise MalformedReplyError("the summary is empty")
    return summary


async def all_of(work: Iterable[Awaitable[_Result]]) -> list[_Result]:
    """As `gather`, but an error leaves nothing running, and so nothing being paid for."""
    tasks = list(map(asyncio.ensure_future, work))
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
