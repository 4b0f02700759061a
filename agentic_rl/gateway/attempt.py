"""Answering one call from a dialogue."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

from agentic_rl.agents.call_options import CallOptions, Draft
from agentic_rl.agents.dialogue import ContextFullError, Dialogue, Exchange, Reply
from agentic_rl.agents.drafts import before_marks
from agentic_rl.agents.external import never_greedy
from agentic_rl.agents.schemas import with_schema
from agentic_rl.core.episode import Message
from agentic_rl.core.sampling import SamplingSettings
from agentic_rl.gateway.api import Answer, Call, Choice, Progress
from agentic_rl.gateway.config import GatewayConfig

_NEARLY_GREEDY = 0.01  # clients send such a temperature for 0, and engines take none below it
_NOT_RUN = "not run, as another call in the same reply is malformed"
_NOTHING = Exchange(Reply("", "length"), "", turn=-1, prompt_tokens=0, sampled_tokens=0)


@dataclass
class Attempt:
    """The turns that one request adds to a dialogue, to `drop` if its answer never arrives."""

    dialogue: Dialogue
    must_sample: bool = False  # a greedy request that is to be trained then samples as usual
    is_trained: bool = True  # a judge's or an opponent's empty reply would be graded as if meant
    turns: list[int] = field(default_factory=list)
    was_shown: bool = False  # whether a stream has been given any of its thought or text
    _shown_texts: dict[int, tuple[int, str]] = field(default_factory=dict)  # with their repairs
    _held_credit: list[float] = field(default_factory=list)
    _is_over: bool = False  # so a reply that is still under way is not repaired

    async def answer(self, call: Call, usual: SamplingSettings, gateway: GatewayConfig) -> Answer:
        settings = self._settings(call, usual, gateway)
        if not gateway.ignore_sampling:
            own = frozenset(name for name, value in call.sampling.items() if value is not None)
            call = replace(call, options=replace(call.options, own_settings=own))
        if call.on_progress:
            call = replace(call, on_progress=partial(self._show, call.on_progress))
        tasks = [
            asyncio.create_task(self._exchange(call, choice, settings, gateway.repairs))
            for choice in range(call.count)
        ]
        try:
            exchanges = await self._gather(tasks)
        except ContextFullError:
            if not (
                gateway.empty_reply_when_full and self.is_trained and self.dialogue.recording.turns
            ):
                raise
            exchanges = [_NOTHING] * call.count
        if settings.max_new_tokens < usual.max_new_tokens:  # many clients always send a large one
            for turn in self.turns:
                self.dialogue.recording.note_own_cap(turn)
        choices = [replace(_choice(each, call), tokens=each.tokens) for each in exchanges]
        self._count_diverged(choices)
        sampled = sum(exchange.sampled_tokens for exchange in exchanges)
        return Answer(call.id, choices, exchanges[0].prompt_tokens, sampled)

    def drop(self) -> None:
        self.dialogue.recording.dropped.update(self.turns)

    def end_early(self) -> None:
        """Keep what was shown to a client that then hung up, which truncates nothing."""
        self.dialogue.recording.own_counts["abandoned_streams"] += 1
        for turn in self.turns:
            self.dialogue.recording.note_own_cap(turn)

    async def _gather(self, tasks: list[asyncio.Task[Exchange]]) -> list[Exchange]:
        try:
            return await asyncio.gather(*map(asyncio.shield, tasks))
        finally:
            self._is_over = True
            if unfinished := [task for task in tasks if task.cancel()]:
                await asyncio.wait(unfinished)  # until each has recorded what it has shown
            last = self.turns[-1] if self.turns else None
            self.dialogue.recording.release_credit(self._held_credit, last)

    def _count_diverged(self, choices: list[Choice]) -> None:
        """Count each choice whose streamed text a late mark has made part of its thought."""
        for index, (_, shown) in self._shown_texts.items():
            if not choices[index].text.lstrip().startswith(shown.lstrip()):
                self.dialogue.recording.own_counts["diverged_streams"] += 1

    def _show(self, show: Callable[[Progress], None], progress: Progress) -> None:
        if not self.was_shown and (progress.reasoning or progress.text):
            self.was_shown, self._held_credit = True, self.dialogue.recording.hold_credit()
        repairs, text = self._shown_texts.get(progress.choice, (0, ""))
        if progress.repairs > repairs or progress.text.startswith(text):
            self._shown_texts[progress.choice] = progress.repairs, progress.text
        show(progress)

    def _settings(
        self, call: Call, usual: SamplingSettings, gateway: GatewayConfig
    ) -> SamplingSettings:
        given = {name: value for name, value in call.sampling.items() if value is not None}
        stop_ids = given.pop("stop_ids", ())
        settings = replace(usual, **({} if gateway.ignore_sampling else given))
        if not call.offer.must_call:  # such a reply has no text, to bind or to stop
            settings = replace(settings, stop=call.stop, stop_ids=stop_ids)
            settings = with_schema(settings, call.schema)
        if self.must_sample and call.train:
            settings = never_greedy(settings, usual)
        if settings.temperature < _NEARLY_GREEDY:
            settings = replace(settings, temperature=0.0)
        return settings

    async def _exchange(
        self, call: Call, choice: int, settings: SamplingSettings, repairs: int
    ) -> Exchange:
        """The reply for the client. After a malformed tool call, the model is told and asked again.

        The client's reward is for the reply that it gets, so those before it are not trained.
        """

        async def ask(messages: list[Message], repair: int) -> Exchange:
            tools, options = call.offer.schemas, _options(call, choice, repair)
            asking = self.dialogue.reply(
                messages, tools, settings, train=call.train, options=options
            )
            return self._checked(self._noted(await asking), call)

        if isinstance(call.prompt, str):
            prompt, options = call.prompt + call.prefill, _options(call, choice, 0)
            asking = self.dialogue.continuation(prompt, settings, train=call.train, options=options)
            rest = self._noted(await asking)
            return replace(rest, answer=call.prefill + rest.answer, prefill=call.prefill)
        exchange = await ask(messages := _messages(call), 0)
        for repair in range(1, repairs + 1):
            reply = exchange.reply
            is_cut = self._is_over or reply.finish_reason == "length"
            if is_cut or not any(c.error for c in reply.tool_calls):
                break
            errors = (c.result(f"Error: {c.error or _NOT_RUN}") for c in reply.tool_calls)
            if messages[-1]["role"] == "assistant":  # a prefill, which the reply includes
                messages.pop()
            messages += [reply.message, *errors]
            try:
                repaired = await ask(messages, repair)
            except ContextFullError:  # the client's own prompt fitted, so it gets its reply
                break
            self.dialogue.recording.leave_untrained(exchange.turn)
            exchange = repaired
        return exchange

    def _noted(self, exchange: Exchange) -> Exchange:
        self.turns.append(exchange.turn)
        return exchange

    def _checked(self, exchange: Exchange, call: Call) -> Exchange:
        """The exchange, in which a call that does not fit its strict tool is malformed."""
        parsed = exchange.reply.tool_calls
        if (calls := tuple(map(call.offer.checked, parsed))) == parsed:
            return exchange
        misfits = sum(new != old for new, old in zip(calls, parsed, strict=True))
        self.dialogue.recording.own_counts["malformed_calls"] += misfits
        return replace(exchange, reply=replace(exchange.reply, tool_calls=calls))


def prompt_tokens(dialogue: Dialogue, call: Call) -> int:
    return dialogue.prompt_tokens(_messages(call), call.offer.schemas, call.options)


def _messages(call: Call) -> list[Message]:
    assert isinstance(call.prompt, list)
    return [*call.prompt, *([{"role": "assistant", "content": call.prefill}] * bool(call.prefill))]


def _options(call: Call, choice: int, repairs: int) -> CallOptions:
    """The call's options. For a stream, they pass on the start of what `_choice` will give."""
    if not (show := call.on_progress):
        return call.options

    def on_draft(draft: Draft) -> None:
        begun = call.prefill if isinstance(call.prompt, str) else draft.prefill
        text = before_marks(draft.answer[len(draft.prefill) :], call.stop)
        text = (begun + text if call.prefill else text).rstrip()
        show(Progress(choice, repairs, draft.reasoning, text, draft.prompt_tokens))

    return replace(call.options, on_draft=on_draft)


def _choice(exchange: Exchange, call: Call) -> Choice:
    """The reply as the client gets it.

    A malformed call is shown as text, since a client may raise on it. A prefill is left out
    if the client has it as a message.
    """
    reply, begun = exchange.reply, exchange.prefill if call.prefill else ""
    if reply.tool_calls and not any(each.error for each in reply.tool_calls):
        text = reply.text if call.prefill else reply.text.removeprefix(exchange.prefill.strip())
        return Choice(text, reply.tool_calls, "tool_calls", reasoning=reply.reasoning)
    text = exchange.answer.removeprefix(exchange.prefill)
    if stop := min((stop for stop in call.stop if stop in text), key=text.index, default=None):
        return Choice(begun + text[: text.index(stop)], (), "stop", stop, reply.reasoning)
    return Choice(begun + text, (), reply.finish_reason, reasoning=reply.reasoning)
