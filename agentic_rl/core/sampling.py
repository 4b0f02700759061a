"""What a sampler is asked, and what it answers."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Protocol

from agentic_rl.core.routes import KnownRoutes, Routes

FinishReason = Literal["stop", "length"]
Alternatives = tuple[tuple[int, float], ...]  # the likeliest ids at one place, with log-probs
_OMITTED_IF_UNUSED = {"constraint": None, "repetition_penalty": 1.0, "stop_ids": ()}
_NEARLY_ZERO = 0.01  # clients send such a temperature or top_p where 0 is not allowed


class SampledToken(NamedTuple):
    id: int
    logprob: float
    version: int


# Gets a token's place in its reply, and the token, from any thread. It may get a place again, and
# may miss the last ones.
TokenListener = Callable[[int, SampledToken], None]


@dataclass(frozen=True)
class Image:
    """All that sampler and trainer need to see the same pixels."""

    png: bytes = field(repr=False)
    options: str  # for the model's processor, in JSON


class ImageTokenizer(Protocol):
    """How a vision model turns an image into tokens."""

    @property
    def mark_id(self) -> int:
        """What the chat template writes for one."""
        ...

    def ids(self, image: Image) -> list[int]:
        """What the model reads in place of that mark."""
        ...


@dataclass(frozen=True)
class Constraint:
    """All that sampler and trainer need to allow the same tokens in a reply."""

    schema: str  # a JSON Schema for the answer, in JSON; empty if `frame` has that rule too
    frame: str = ""  # a Lark grammar of the whole reply around the rule `answer`; an API needs none
    begun_ids: tuple[int, ...] = ()  # the start of the reply, which the prompt already holds

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "Constraint":
        return cls(saved["schema"], saved["frame"], tuple(saved["begun_ids"]))


@dataclass(frozen=True)
class SamplingSettings:
    max_new_tokens: int
    min_new_tokens: int = 0
    temperature: float = 1.0  # 0 is greedy
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    stop: tuple[str, ...] = ()
    constraint: Constraint | None = None
    repetition_penalty: float = 1.0  # for the tokens of the prompt and the reply
    stop_ids: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        rules = {
            "max_new_tokens": (_is_count(self.max_new_tokens, 1), "an integer of at least 1"),
            "min_new_tokens": (_is_count(self.min_new_tokens, 0), "an integer of at least 0"),
            "temperature": (0 <= self.temperature < float("inf"), "at least 0"),
            "top_k": (self.top_k is None or _is_count(self.top_k, 1), "an integer of at least 1"),
            "top_p": (0 <= self.top_p <= 1, "between 0 and 1"),
            "min_p": (0 <= self.min_p <= 1, "between 0 and 1"),
            "presence_penalty": (abs(self.presence_penalty) <= 2, "between -2 and 2"),
            "frequency_penalty": (abs(self.frequency_penalty) <= 2, "between -2 and 2"),
            "stop": (all(isinstance(s, str) and s for s in self.stop), "non-empty strings"),
            "repetition_penalty": (0.1 <= self.repetition_penalty <= 10, "between 0.1 and 10"),
            "stop_ids": (all(_is_count(id, 0) for id in self.stop_ids), "token ids"),
        }
        for name, (holds, expected) in rules.items():
            if not holds:
                raise ValueError(f"{name} must be {expected}, not {getattr(self, name)!r}")
        if self.constraint and (self.has_stops or self.min_new_tokens):
            name = "stop" if self.has_stops else "min_new_tokens"
            raise ValueError(f"a call with a schema cannot have {name}: it ends when its JSON does")

    def as_json(self) -> dict[str, Any]:
        """Its fields, with the later ones only if used, as older files and keys lack them."""
        fields = {k: v for k, v in vars(self).items() if v != _OMITTED_IF_UNUSED.get(k, ...)}
        return fields | ({"constraint": dict(vars(self.constraint))} if self.constraint else {})

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> "SamplingSettings":
        constraint = Constraint.from_json(saved["constraint"]) if saved.get("constraint") else None
        typed: dict[str, Any] = {"stop": tuple(saved["stop"]), "constraint": constraint}
        typed["stop_ids"] = tuple(saved.get("stop_ids", ()))
        return cls(**saved | typed)

    @property
    def has_stops(self) -> bool:
        return bool(self.stop or self.stop_ids)

    @property
    def is_greedy(self) -> bool:
        """Whether the likeliest token is always chosen, so that a reply is not a sample."""
        is_one_left = self.top_k == 1 or self.top_p <= _NEARLY_ZERO or self.min_p == 1
        return is_one_left or self.temperature < _NEARLY_ZERO

    @property
    def logprob_temperature(self) -> float:
        """Greedy decoding has no distribution of its own, so it reports the model's."""
        return self.temperature or 1.0


def _is_count(value: object, least: int) -> bool:
    return isinstance(value, int) and value >= least


@dataclass(frozen=True)
class SampleRequest:
    prompt_ids: list[int]
    settings: SamplingSettings
    seed: int
    group: int = 0  # requests of one group share prefixes, which routing keeps together
    urgent: bool = False  # goes before those that are waiting
    images: tuple[Image, ...] = ()  # all that the prompt has tokens for
    episode: int = 0  # tells apart the conversations of a group
    begun: "Sample | None" = None  # the reply so far, from an engine that handed it over
    known_routes: KnownRoutes = field(default_factory=KnownRoutes)  # need not be sent again
    alternatives: int = 0  # how many of the likeliest tokens to report at each place
    listener: TokenListener | None = field(default=None, compare=False)  # never sent to an actor


@dataclass(frozen=True)
class Sample:
    """`logprobs` follow the temperature and any constraint, but no filter, penalty or EOS ban."""

    ids: list[int]  # with the end-of-sequence token, if one was sampled
    logprobs: list[float]
    finish_reason: FinishReason
    version: int  # the last step whose update the weights held, at the first token
    # Where an update arrived mid-reply: the first token after it, and the new version.
    version_changes: tuple[tuple[int, int], ...] = ()
    routes: Routes | None = field(default=None, compare=False)  # of the prompt's tokens too
    alternatives: tuple[Alternatives, ...] = ()  # for each token, if the request asked for any

    def ended_after(self, length: int) -> "Sample":
        """As if a stop string had ended it there."""
        return replace(
            self,
            ids=self.ids[:length],
            logprobs=self.logprobs[:length],
            finish_reason="stop",
            version_changes=tuple(change for change in self.version_changes if change[0] < length),
            alternatives=self.alternatives[:length],
        )


class Sampler(Protocol):
    async def sample(self, request: SampleRequest) -> Sample: ...
