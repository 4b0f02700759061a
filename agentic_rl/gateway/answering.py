"""From an API's call to the model's replies."""

import asyncio
import uuid
from dataclasses import dataclass, field, replace

from agentic_rl.agents.dialogue import ContextFullError, Dialogue, Exchange, Reply
from agentic_rl.agents.external import never_greedy
from agentic_rl.core.sampling import SamplingSettings
from agentic_rl.gateway.api import Answer, Call
from agentic_rl.gateway.config import GatewayConfig

_NEARLY_GREEDY = 0.01  # clients send such a temperature for 0, and engines take none below it
_NOT_RUN = "not run, as another call in the same reply is malformed"
_NOTHING = Exchange(Reply("", "length"), "", turn=-1, prompt_tokens=0, sampled_tokens=0)


@dataclass
class Attempt:
    """The turns that one request adds to a dialogue, to `drop` if its answer never arrives."""

    dialogue: Dialogue
    must_sample: bool = False  # a greedy request then gets the usual settings
    turns: list[int] = field(default_factory=list)

    async def answer(self, call: Call, usual: SamplingSettings, gateway: GatewayConfig) -> Answer:
        given = {name: value for name, value in call.sampling.items() if value is not None}
        settings = replace(usual, stop=call.stop, **({} if gateway.ignore_sampling else given))
        if self.must_sample:
            settings = never_greedy(settings, usual)
        if settings.temperature < _NEARLY_GREEDY:
            settings = replace(settings, temperature=0.0)
        choices = [
            asyncio.create_task(self._choice(call, settings, gateway.repairs))
            for _ in range(call.count)
        ]
        try:
            return Answer.of(uuid.uuid4().hex, await asyncio.gather(*choices), call.stop)
        except ContextFullError:
            if not (gateway.empty_reply_when_full and self.dialogue.recording.turns):
                raise
            return Answer.of(uuid.uuid4().hex, [_NOTHING] * call.count, call.stop)
        finally:
            for choice in choices:
                choice.cancel()

    def drop(self) -> None:
        self.dialogue.recording.dropped.update(self.turns)

    async def _choice(self, call: Call, settings: SamplingSettings, repairs: int) -> Exchange:
        """The reply for the client. After a malformed tool call, the model is told and asked again.

        The client's reward is for the reply that it gets, so those before it are not trained.
        """
        if isinstance(call.prompt, str):
            return self._noted(await self.dialogue.continuation(call.prompt, settings))
        messages = list(call.prompt)
        exchange = self._noted(await self.dialogue.reply(messages, call.tools, settings))
        for _ in range(repairs):
            reply = exchange.reply
            if reply.finish_reason == "length" or not any(c.error for c in reply.tool_calls):
                break
            errors = (c.result(f"Error: {c.error or _NOT_RUN}") for c in reply.tool_calls)
            if messages[-1]["role"] == "assistant":  # a prefill, which the reply includes
                messages.pop()
            messages += [reply.message, *errors]
            try:
                repaired = self._noted(await self.dialogue.reply(messages, call.tools, settings))
            except ContextFullError:  # the client's own prompt fitted, so it gets its reply
                break
            self.dialogue.recording.leave_untrained(exchange.turn)
            exchange = repaired
        return exchange

    def _noted(self, exchange: Exchange) -> Exchange:
        self.turns.append(exchange.turn)
        return exchange
