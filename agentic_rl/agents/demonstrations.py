"""Conversations from the data, as episodes with the very tokens that a rollout would have."""

import asyncio
from dataclasses import dataclass

from agentic_rl.agents.dialogue import ContextFullError
from agentic_rl.agents.policy import Policy
from agentic_rl.core.episode import Episode, Failure, Group, Message, Task
from agentic_rl.core.errors import UserError
from agentic_rl.core.rollout import GroupRequest
from agentic_rl.core.templates import filled


def conversation(task: Task, prompt: str, completion: str, place: str) -> list[Message]:
    """A row's `messages`, or else a question and a reply made from the two templates."""
    if (messages := task.get("messages")) is None:
        user = filled(prompt, task, f"{place}: sft.prompt")
        reply = filled(completion, task, f"{place}: sft.completion")
        return [{"role": "user", "content": user}, {"role": "assistant", "content": reply}]
    if not isinstance(messages, list) or not all(
        isinstance(m, dict) and "role" in m for m in messages
    ):
        raise UserError(f"{place}: `messages` must be a list of objects that have a role")
    if "assistant" not in (message["role"] for message in messages[1:]):
        raise UserError(f"{place}: `messages` has no reply of the assistant's to learn")
    # Parquet gives every message the keys of all.
    return [{k: v for k, v in m.items() if v is not None or k == "content"} for m in messages]


@dataclass(frozen=True)
class Demonstrations:
    """A `Rollouts` that samples nothing."""

    policy: Policy
    prompt: str
    completion: str

    def start(self, requests: list[GroupRequest]) -> list[asyncio.Future[Group]]:
        return [asyncio.create_task(self._group(request)) for request in requests]

    async def _group(self, request: GroupRequest) -> Group:
        task, dialogue = request.task, self.policy.dialogue(0, request.id)
        messages = conversation(task, self.prompt, self.completion, "data.train")
        try:
            for index, message in enumerate(messages):
                if index and message["role"] == "assistant":
                    dialogue.demonstrate(messages[:index], task.get("tools") or [], message)
        except ContextFullError as error:
            return Group([Episode(task, request.id, [], failure=Failure("too_long", str(error)))])
        turns = dialogue.recording.turns
        return Group([Episode(task, request.id, turns, 0.0, messages=messages, is_given=True)])
