"""What a client of the gateway can ask of one call, beside its sampling settings."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Draft(NamedTuple):
    """The start of an unfinished reply, which its next tokens are not expected to change."""

    reasoning: str
    answer: str  # up to its first tool call
    prefill: str  # the start of `answer` that the caller gave
    prompt_tokens: int


class ScoredToken(NamedTuple):
    spelling: bytes
    logprob: float
    alternatives: tuple["ScoredToken", ...] = ()


@dataclass(frozen=True)
class CallOptions:
    must_call: tuple[str, ...] = ()  # the answer is only calls, each of one of these tools
    one_call: bool = False  # at most
    pattern: str | None = None  # a regular expression for the whole answer
    thinks: bool | None = None  # None leaves it to the template
    hints: dict[str, Any] = field(default_factory=dict)  # as `template`, for what nothing else sets
    template: dict[str, Any] = field(default_factory=dict)  # over `model.chat_template_kwargs`
    logprobs: int | None = None  # if they are wanted, with so many alternatives for each token
    own_settings: frozenset[str] = frozenset()  # the sampling settings that the client gave
    # First called once the prompt is accepted. If the call is cancelled, it ends at its last draft.
    on_draft: Callable[[Draft], None] | None = None


NO_OPTIONS = CallOptions()
