"""Conversations from the data, as episodes with the very tokens that a rollout would have."""

import asyncio
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from agentic_rl.agents.dialogue import ContextFullError
from agentic_rl.agents.policy import Policy
from agentic_rl.core.episode import Episode, Failure, Group, Task, Turn
from agentic_rl.core.loop import GroupRequest, Learned, Metrics
from agentic_rl.core.model import Roles
from agentic_rl.errors import UserError
from agentic_rl.methods.base import Experience, GradientMethod
from agentic_rl.methods.sft.rows import Conversation, conversation


class Sft(GradientMethod):
    """Every token counts alike."""

    default_keys = {"loss": "cross_entropy"}
    used_keys = ("sft",)
    uses_rewards = False
    is_supervised = True

    def check_tasks(self, tasks: Sequence[Task], place_of_row: Callable[[int], str]) -> None:
        if self.config.is_given:
            self.given_episodes().check(tasks, place_of_row)

    def given_episodes(self) -> "Demonstrations":
        return Demonstrations(self.chat_model, self.config.sft.prompt, self.config.sft.completion)

    async def estimate(self, experience: Experience, roles: Roles) -> tuple[Tensor, Metrics]:
        return torch.ones(len(experience.batch.columns.episode)), {}

    async def learn(self, groups: list[Group], roles: Roles) -> Learned:
        learned = await super().learn(groups, roles)
        return learned.with_metrics({"sft/loss": learned.metrics.get("policy/loss", 0.0)})


@dataclass(frozen=True)
class Demonstrations:
    """A `Rollouts` that samples nothing."""

    policy: Policy
    prompt: str
    completion: str

    def start(self, requests: list[GroupRequest]) -> list[asyncio.Future[Group]]:
        return [asyncio.create_task(self._group(request)) for request in requests]

    def check(self, tasks: Iterable[Task], place_of_row: Callable[[int], str]) -> None:
        """Read every row, and write one of each kind with the model's template, or raise."""
        written: set[Hashable] = set()
        for row, task in enumerate(tasks):
            meant = conversation(task, self.prompt, self.completion, place_of_row(row))
            if (kinds := _kinds(meant)) <= written:
                continue
            if not (failure := self._episode(task, row, meant).failure):
                written |= kinds
            elif failure.cause != "too_long":
                raise UserError(f"{place_of_row(row)}: {failure.detail}")

    async def _group(self, request: GroupRequest) -> Group:
        meant = conversation(request.task, self.prompt, self.completion, "data.train")
        return Group([self._episode(request.task, request.id, meant)])

    def _episode(self, task: Task, group: int, meant: Conversation) -> Episode:
        try:
            turns = self._turns(meant, group)
        except ContextFullError as error:
            return Episode(task, group, [], failure=Failure("too_long", str(error)))
        except (ValueError, TypeError, OSError) as error:  # the last two are an image's
            return Episode(task, group, [], failure=Failure("refused", str(error)))
        return Episode(task, group, turns, 0.0, messages=meant.messages, is_given=True)

    def _turns(self, meant: Conversation, group: int) -> list[Turn]:
        # A template that cannot think needs no switch for it.
        for option in meant.template_options.keys() - {"enable_thinking"}:
            if option not in str(self.policy.codec.tokenizer.chat_template):
                raise ValueError(f"chat_template_kwargs has `{option}`, which the template lacks")
        dialogue = self.policy.with_template_options(meant.template_options).dialogue(0, group)
        if meant.is_plain_text:
            dialogue.demonstrate_text(meant.messages[0]["content"])
        else:
            for index in meant.learned:
                dialogue.demonstrate(meant.messages[:index], meant.tools, meant.messages[index])
        return dialogue.recording.turns


def _kinds(meant: Conversation) -> set[Hashable]:
    """What in a row a template might refuse: each message's sort, and the role before it."""
    options = tuple(
        (k, v if isinstance(v, bool) else None) for k, v in meant.template_options.items()
    )
    roles = [None, *(message["role"] for message in meant.messages)]
    return {
        (
            options,
            bool(meant.tools),
            index in meant.learned,
            *roles[index : index + 2],
            type(message["content"]),
            bool(message["content"]),
            "reasoning_content" in message,
            "</think>" in message["content"],
            min(2, len(message.get("tool_calls", ()))),
        )
        for index, message in enumerate(meant.messages)
    }
