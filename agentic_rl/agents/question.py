"""One call to the policy, once its conversation is rendered: how to sample and read the reply."""

from bisect import bisect_left
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from agentic_rl.agents.call_grammar import CallGrammar
from agentic_rl.agents.call_options import CallOptions, Draft
from agentic_rl.agents.dialogue import Reply
from agentic_rl.agents.lark import regex
from agentic_rl.agents.schemas import framed
from agentic_rl.agents.spelling import Speller
from agentic_rl.agents.text import DecodedReply, unescaped
from agentic_rl.agents.thinking import Split
from agentic_rl.core.episode import Message
from agentic_rl.core.sampling import Constraint, Image, Sample, SamplingSettings
from agentic_rl.core.tool_call import ToolCall, ToolSchema, functions_of

_CLOSING_TOKENS = 64  # at most, from a call's last argument to its end
_AFTER_CALL = "TextProbe"  # it is read as text only once the call is closed
_call_grammar = lru_cache(maxsize=16)(CallGrammar)


class Reading(NamedTuple):
    sample: Sample
    decoded: DecodedReply
    reply: Reply
    answer: str  # with its tool calls as the model wrote them


@dataclass(frozen=True)
class Question:
    speller: Speller
    history: list[Message]
    images: tuple[Image, ...]
    tools: list[ToolSchema]
    options: CallOptions
    text: str  # the prompt, up to where the reply begins
    prefill: str

    def settings(self, settings: SamplingSettings) -> SamplingSettings:
        """The settings, with what the template adds for tools or for a constraint."""
        template, options = self.speller.template, self.options
        answer, has_header = settings.constraint, False
        if options.must_call:
            functions = [functions_of(self.tools)[name] for name in options.must_call]
            rules = _call_grammar(self.speller).rules(functions, one_call=options.one_call)
            answer, has_header = Constraint("", rules), template.tool_format.has_own_headers
        elif self.tools and (answer or options.pattern is not None):
            raise ValueError(
                "a call with a schema cannot have tools, as its reply could call none; use the "
                "tools first, and then ask for the answer in a call without them"
            )
        elif self.tools:
            return replace(settings, stop=settings.stop + template.tool_format.stops(self.tools))
        elif options.pattern is not None:
            answer = Constraint("", f"answer: {regex(options.pattern)}")
        if not answer:
            return settings
        constraint = framed(answer, self.speller, self.text, self.prefill, has_header=has_header)
        return replace(settings, min_new_tokens=0, constraint=constraint)

    def given_answer(self, settings: SamplingSettings) -> str:
        """The part of the answer that the prefill holds."""
        return unescaped(self._split(self.prefill, settings).answer)

    def draft(self, settings: SamplingSettings, sampled: str, prompt_tokens: int) -> Draft:
        text = self.prefill + sampled
        thought, answer = self.speller.read_unfinished(
            text, self.text, self.tools, is_constrained=bool(settings.constraint)
        )
        given = self.given_answer(settings) if self.prefill else ""
        return Draft(thought, answer, given, prompt_tokens)

    def read(self, sample: Sample, settings: SamplingSettings, id: str) -> Reading:
        """The reply in the sampled ids. Only its answer can call a tool."""
        template = self.speller.template
        decoded = template.codec.decode_sample(sample, settings)
        text = self.prefill + decoded.escaped
        raw_text, thought, answer = map(unescaped, (text, *self._split(text, settings)))
        said, calls = answer, list[ToolCall]()
        if self.tools and answer:
            said, calls = template.tool_format.parse(answer, self.tools, id)
        elif self.tools:
            calls = template.tool_format.calls_in_thought(thought, self.tools, id)
        reply = Reply(said, sample.finish_reason, tuple(calls), thought, raw_text)
        return Reading(sample, decoded, reply, answer)

    def to_first_call(self, whole: Reading, settings: SamplingSettings, id: str) -> Reading:
        """The reply as if sampling had stopped at the token that closes its first call.

        Even an end token goes: to train a token only where it has one value biases the gradient.
        Where the calls are one JSON list, that closes them. A malformed call has no sure end.
        """
        format, first = self.speller.template.tool_format, whole.reply.tool_calls[:1]
        if not first or settings.constraint:  # a grammar leaves no choice after the call
            return whole

        def up_to(length: int) -> Reading:
            return self.read(whole.sample.ended_after(length), settings, id)

        def is_written(length: int) -> bool:
            """Unlike `is_closed`, this stays true while an outer tag is half written."""
            calls = up_to(length).reply.tool_calls[:1]
            return any(replace(call, error=None) == first[0] for call in calls)

        def is_closed(length: int) -> bool:
            probe = _AFTER_CALL if format.has_closing_tag else ""
            said, calls = format.parse(up_to(length).answer + probe, self.tools, id)
            return tuple(calls[:1]) == first and (len(calls) > 1 or probe in said)

        if format.has_parallel_calls and not first[0].error:
            lengths = range(1, len(whole.sample.ids) + 1)
            later = lengths[bisect_left(lengths, True, key=is_written) :][:_CLOSING_TOKENS]
            whole = next(map(up_to, filter(is_closed, later)), whole)
        return whole._replace(reply=replace(whole.reply, tool_calls=first))

    def _split(self, text: str, settings: SamplingSettings) -> Split:
        read = self.speller.read_constrained if settings.constraint else self.speller.read
        return read(text, self.text)
