"""A reply as it grows, and the rules that end it. All hosted samplers share them."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

from agentic_rl.core.chat_template import TemplateChoice
from agentic_rl.core.grammar import Grammars, Matcher
from agentic_rl.core.routes import Routes
from agentic_rl.core.sampling import Alternatives, FinishReason, Sample, SampledToken, SampleRequest
from agentic_rl.models.architecture import media_token_ids, read_config
from agentic_rl.samplers.routes import with_known
from agentic_rl.weights.tokenizer import read_tokenizer, read_turn_ends


@dataclass(frozen=True)
class ReplyRules:
    context_tokens: int
    vocabulary_size: int
    ends: frozenset[int]
    decode: Callable[[list[int]], str]
    banned: frozenset[int] = frozenset()  # a reply's would be taken for the place of an image
    grammars: Grammars | None = None

    @classmethod
    def read(cls, folder: Path, context_tokens: int, template: TemplateChoice) -> "ReplyRules":
        tokenizer = read_tokenizer(folder, template.text)
        ends = read_turn_ends(folder, tokenizer, template.kwargs).ids
        config = read_config(folder)
        vocabulary_size = config.get_text_config().vocab_size
        banned, grammars = media_token_ids(config), Grammars(lambda: tokenizer)
        return cls(context_tokens, vocabulary_size, ends, tokenizer.decode, banned, grammars)

    def check(self, prompt: list[int]) -> None:
        limit, vocabulary = self.context_tokens, self.vocabulary_size
        if not 0 < len(prompt) < limit:
            raise ValueError(f"a prompt needs 1 to {limit - 1} tokens, not {len(prompt)}")
        if not 0 <= min(prompt) <= max(prompt) < vocabulary:
            raise ValueError(f"the prompt has an id outside the vocabulary of {vocabulary}")


class HandedOverError(Exception):
    """Ends a `sample` call whose reply another engine is to finish."""

    def __init__(self, request: SampleRequest) -> None:
        self.request = request


class GrowingReply:
    def __init__(self, request: SampleRequest, rules: ReplyRules) -> None:
        rules.check(request.prompt_ids)
        self.settings = request.settings
        self.urgent = request.urgent
        self.wanted_alternatives = request.alternatives
        self.tokens = list(request.prompt_ids)
        self.max_length = min(len(self.tokens) + self.settings.max_new_tokens, rules.context_tokens)
        self.logprobs: list[float] = []
        self.finish_reason: FinishReason | None = None
        self._prompt_length = len(self.tokens)
        self._rules = rules
        self._alternatives: list[Alternatives] = []
        self._first_token_of: dict[int, int] = {}  # by version of the weights
        self._matcher: Matcher | None = None
        if self.settings.constraint:
            assert rules.grammars
            self._matcher = rules.grammars.matcher(self.settings.constraint)
        self._request = request
        if begun := request.begun:
            versions, version = dict(begun.version_changes), begun.version
            for at, (token, logprob) in enumerate(zip(begun.ids, begun.logprobs, strict=True)):
                others = begun.alternatives[at] if begun.alternatives else ()
                self.append(token, logprob, version := versions.get(at, version), others)

    @property
    def sampled_ids(self) -> list[int]:
        return self.tokens[self._prompt_length :]

    @property
    def may_stop(self) -> bool:
        return len(self.logprobs) >= self.settings.min_new_tokens

    @property
    def is_followed(self) -> bool:
        """Whether an engine must report each token, for a listener or to find a stop."""
        return self.settings.has_stops or bool(self._request.listener)

    def mask(self) -> bytes | None:
        """The next tokens that its constraint allows, for `TokenMasks.of`. None allows all."""
        return self._matcher.mask() if self._matcher else None

    @property
    def error(self) -> Exception | None:
        """Why it has no result: its grammar gave up, or the sampler did not apply its `mask`."""
        problem = self._matcher and self._matcher.problem
        return (
            ValueError(f"a reply could not be held to its schema: {problem}") if problem else None
        )

    def append(
        self, token: int, logprob: float, version: int, likeliest: Iterable[tuple[int, float]] = ()
    ) -> None:
        if self._request.listener:
            self._request.listener(len(self.logprobs), SampledToken(token, logprob, version))
        if self.wanted_alternatives:
            allowed = sorted((p for p in likeliest if p[1] > -math.inf), key=lambda p: -p[1])
            self._alternatives.append(tuple(allowed[: self.wanted_alternatives]))
        self._first_token_of.setdefault(version, len(self.logprobs))
        self.tokens.append(token)
        self.logprobs.append(logprob)
        if self._matcher:
            self._matcher.advance([token])
        if token in self._rules.ends or self.error or (self.may_stop and self._wrote_stop()):
            self.finish_reason = "stop"
        elif len(self.tokens) >= self.max_length:
            self.finish_reason = "length"

    def result(self) -> Sample:
        assert self.finish_reason
        if error := self.error:
            raise error
        return self._as_sample(self.finish_reason)

    def handed_over(self, routes: Routes | None = None) -> HandedOverError:
        """A reply with penalties starts again, as an engine may count only its own tokens.

        One that a listener has seen cannot.
        """
        has_penalty = self.settings.presence_penalty or self.settings.frequency_penalty
        if (has_penalty and not self._request.listener) or not self.logprobs:
            return HandedOverError(self._request)
        begun = replace(self._as_sample("length"), routes=routes)
        return HandedOverError(replace(with_known(self._request, routes), begun=begun))

    def _as_sample(self, finish_reason: FinishReason) -> Sample:
        (_, version), *changes = ((first, v) for v, first in self._first_token_of.items())
        ids, likeliest = self.sampled_ids, tuple(self._alternatives)
        return Sample(ids, self.logprobs, finish_reason, version, tuple(changes), None, likeliest)

    def _wrote_stop(self) -> bool:
        # A token holds at least one byte; one more guards against a decoder's leading-space rule.
        return self.tokens[-1] in self.settings.stop_ids or any(
            stop in self._rules.decode(self.sampled_ids[-len(stop.encode()) - 1 :])
            for stop in self.settings.stop
        )
