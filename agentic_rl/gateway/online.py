"""Serving a model that learns from what its callers say of its replies."""

import asyncio
import hmac
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from http import HTTPStatus

from aiohttp import web
from pydantic import BaseModel, ConfigDict, Field, StrictBool, model_validator

from agentic_rl.agents.dialogue import Recording
from agentic_rl.agents.policy import Policy
from agentic_rl.core.episode import Episode, Turn
from agentic_rl.core.sampling import SamplingSettings
from agentic_rl.errors import UserError
from agentic_rl.gateway.api import Answer, ApiError, Call
from agentic_rl.gateway.attempt import Attempt, prompt_tokens
from agentic_rl.gateway.config import GatewayConfig
from agentic_rl.gateway.routes import Session, listen, read_body
from agentic_rl.loop.feedback import FeedbackFeed, Verdict
from agentic_rl.runtime.seeds import derive_seed

_REFUSALS: dict[Verdict, tuple[HTTPStatus, str]] = {
    "unknown": (
        HTTPStatus.NOT_FOUND,
        "no completion has this id, or it is too old or had train: false",
    ),
    "conflict": (HTTPStatus.CONFLICT, "this completion already has other feedback"),
    "backlog": (HTTPStatus.TOO_MANY_REQUESTS, "too much feedback awaits training; send it later"),
}


class _Feedback(BaseModel):
    model_config = ConfigDict(extra="forbid")

    id: str
    accepted: StrictBool | None = None
    reward: float | None = Field(None, ge=-1, le=1, strict=True)

    @model_validator(mode="after")
    def _has_one(self) -> "_Feedback":
        if (self.accepted is None) == (self.reward is None):
            raise ValueError("give either `accepted` or `reward`")
        return self

    @property
    def value(self) -> float:
        return (1.0 if self.accepted else -1.0) if self.reward is None else self.reward


@dataclass(frozen=True)
class OnlineService:
    """Serves the policy and takes feedback. Each completion is an episode of its own."""

    policy: Policy
    sampling: SamplingSettings
    settings: GatewayConfig
    log: FeedbackFeed
    key: str

    @asynccontextmanager
    async def listening(self, host: str, port: int) -> AsyncIterator[int]:
        """Serve for as long as the context lasts, and yield the port."""
        routes = {"/v1/feedback": self._take_feedback}
        try:
            server = await listen(self._for_key, (host, port), self.settings.max_body_bytes, routes)
        except OSError as error:
            raise UserError(f"serve.port: cannot listen at {host}:{port}: {error}") from error
        try:
            yield server.addresses[0][1]
        finally:
            await asyncio.shield(server.cleanup())

    @asynccontextmanager
    async def answering(
        self, call: Call, fingerprint: bytes, *, is_retry: bool
    ) -> AsyncIterator[Answer]:
        if call.count > 1:
            raise ValueError("n must be 1, as feedback is for a whole completion")
        await self.log.opened()
        # A conversation's later calls begin alike, and so reach the replica that has its prefix.
        opening = call.prompt[: 256 if isinstance(call.prompt, str) else 2]
        dialogue = self.policy.dialogue(secrets.randbits(63), derive_seed(str(opening)))
        attempt = Attempt(dialogue, must_sample=True)  # or its feedback could not be trained
        answer = await attempt.answer(call, self.sampling, self.settings)
        if call.train:
            await self.log.add(answer.id, _episode(answer.id, dialogue.recording))
        yield answer

    @property
    def ignored_fields(self) -> tuple[str, ...]:
        return self.settings.ignore_fields

    def prompt_tokens(self, call: Call) -> int:
        return prompt_tokens(self.policy.dialogue(0, 0), call)

    def refused(self, refusal: ApiError, cause: Exception) -> None:
        """The caller is told, and no episode is left to fail."""

    def _for_key(self, key: str) -> "OnlineService | None":
        given = key.encode(errors="replace")
        return self if hmac.compare_digest(given, self.key.encode()) else None

    async def _take_feedback(self, request: web.Request, _: Session) -> web.Response:
        feedback = await read_body(request, _Feedback)
        await self.log.opened()
        if refusal := _REFUSALS.get(await self.log.rate(feedback.id, feedback.value)):
            raise ApiError(*refusal)
        return web.json_response({"id": feedback.id, "reward": feedback.value})


def _episode(id: str, recording: Recording) -> Episode:
    turns, messages, is_full = [_last_alone(recording.turns)], recording.messages, recording.is_full
    return Episode({"id": id}, 0, turns, 0.0, messages=messages, ran_out_of_context=is_full)


def _last_alone(turns: list[Turn]) -> Turn:
    """The last turn, with earlier malformed calls as mere context: the caller never saw them."""
    turn = turns[-1]
    while turn.parent is not None:
        parent = turns[turn.parent]
        context_ids = parent.context_ids + parent.sampled_ids + turn.context_ids
        images = parent.images + turn.images
        turn = replace(turn, parent=parent.parent, context_ids=context_ids, images=images)
    return turn
