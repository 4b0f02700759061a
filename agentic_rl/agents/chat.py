"""`Chat`: what an agent is given."""

import copy
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import replace
from numbers import Real
from socket import socket
from typing import Any, SupportsFloat

import numpy as np

from agentic_rl.agents.dialogue import ContextFullError, Dialogue, Reply
from agentic_rl.agents.episode_roles import EpisodeRoles
from agentic_rl.agents.outcome import checked_reward
from agentic_rl.agents.schemas import Schema, with_schema
from agentic_rl.core.episode import POLICY, Message
from agentic_rl.core.sampling import SamplingSettings
from agentic_rl.tools.tool import as_tool

# Enough for a loop over turns to run out, and so be graded; an endless loop gets an error.
_MAX_EMPTY_REPLIES = 100
ROLE_MARK = "."  # in an API key, between the episode's own key and a role


class Chat:
    """One episode's access to the model."""

    def __init__(
        self,
        dialogue: Dialogue,
        settings: SamplingSettings,
        *,
        evaluating: bool = False,
        step: int = 0,
        roles: EpisodeRoles | None = None,
    ) -> None:
        self.evaluating = evaluating  # whether the episode is held out, and so never trained
        self.step = step  # of the run, which trains or evaluates the episode
        self._dialogue = dialogue
        self._settings = settings
        self._overflows = 0
        self._address: tuple[str, str] | None = None  # the gateway sets it
        self._has_completed = False  # then a model name at the gateway may be a second model's
        self._passed_variables: dict[str, str] = {}  # the gateway sets them, for `run_command`
        # The gateway sets it. It serves only one key on a listening socket, and gives the URL.
        self._serve_on: Callable[[str, socket], AbstractAsyncContextManager[str]] | None = None
        self._roles = roles
        # An episode's chats share it. It starts empty, as a cycle would keep the episode's memory.
        self._of_roles: dict[str, Chat] = {}
        self._is_trained = True  # whether its role's model is
        self._latest = dialogue  # of the role that last answered its `complete`

    def as_role(self, role: str) -> "Chat":
        """This episode's chat for another role, to give to `use_tools` or `run_command`."""
        if not self._roles:
            raise RuntimeError("this chat belongs to no episode, so it has no roles")
        dialogue = self._roles.dialogue(role)
        own = copy.copy(main := self._of_roles.setdefault(POLICY, self))
        own._dialogue = own._latest = dialogue
        own._overflows, own._has_completed, own._is_trained = 0, False, self._roles.trains(role)
        own._address = main._address and (main.base_url, f"{main.api_key}{ROLE_MARK}{role}")
        return self._of_roles.setdefault(role, own)

    async def complete(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Any] | None = None,
        max_new_tokens: int | None = None,
        temperature: float | None = None,
        stop: str | Sequence[str] = (),
        prefill: str = "",
        schema: Schema | None = None,
        train: bool = True,
        role: str | None = None,
    ) -> Reply:
        """Sample the assistant's reply to the whole conversation so far.

        The reply begins with `prefill`, which is not trained, and keeps the `stop` string that
        ended it. When a conversation outgrows the context, the reply is empty, with finish reason
        "length". A greedy reply, or one with `train=False`, is recorded but not trained. With a
        `schema`, the answer is JSON that fits it, unless the reply is cut off. A `role` has its own
        reward and baseline, and the config may give it another model.
        """
        chat = self if role is None else self.as_role(role)
        chat._has_completed = True
        begun = [{"role": "assistant", "content": prefill}] if prefill else []
        messages = [*_checked(messages), *begun]
        settings = replace(self._settings, stop=(stop,) if isinstance(stop, str) else tuple(stop))
        if max_new_tokens is not None:
            settings = replace(settings, max_new_tokens=max_new_tokens)
        if temperature is not None:
            settings = replace(settings, temperature=temperature)
        settings = with_schema(settings, schema)
        offered = [tool if isinstance(tool, dict) else as_tool(tool).schema for tool in tools or ()]
        try:
            exchange = await chat._dialogue.reply(messages, offered, settings, train=train)
        except ContextFullError:
            chat._overflows += 1
            # The empty reply of a judge or an opponent would be graded as if it were meant.
            is_gradable = chat._is_trained and chat._dialogue.recording.turns
            if chat._overflows > _MAX_EMPTY_REPLIES or not is_gradable:
                raise
            return Reply("", "length")
        finally:
            self._latest = chat._dialogue
        if max_new_tokens is not None:
            chat._dialogue.recording.note_own_cap(exchange.turn)
        return exchange.reply

    def credit(self, reward: float) -> None:
        """Say that the latest reply earned this much of the reward that the agent will return."""
        self._latest.recording.credit(checked_reward(reward))

    def log(self, /, **numbers: SupportsFloat) -> None:
        """Report figures as the metrics `agent/NAME`, which are never a reward.

        The latest value of a name counts, and replaces any count of ours with that name.
        """
        recording = self._of_roles.get(POLICY, self)._dialogue.recording
        recording.log({name: _checked_figure(name, value) for name, value in numbers.items()})

    @property
    def malformed_calls(self) -> int:
        """How many tool calls were malformed so far, with those that the gateway had repaired."""
        return self._dialogue.recording.own_counts["malformed_calls"]

    @property
    def base_url(self) -> str:
        """The URL for an OpenAI or Anthropic client, whose calls then belong to this episode."""
        return self._gateway_address()[0]

    @property
    def api_key(self) -> str:
        return self._gateway_address()[1]

    def _gateway_address(self) -> tuple[str, str]:
        if not self._address:
            raise RuntimeError("chat.base_url and chat.api_key need gateway.enabled: true")
        return self._address


def _checked_figure(name: str, value: object) -> float:
    rule = f"chat.log needs a finite number for {name}, not {value!r:.80}"
    if not isinstance(value, Real | np.bool_):
        raise TypeError(rule)
    if not math.isfinite(value):
        raise ValueError(rule)
    return float(value)


def _checked(messages: Sequence[Message]) -> list[Message]:
    if not isinstance(messages, list | tuple) or not messages:
        raise TypeError(f"chat.complete needs a non-empty list of messages, not {messages!r:.80}")
    for index, message in enumerate(messages):
        if not isinstance(message, dict) or "role" not in message:
            raise TypeError(
                f"messages[{index}] must be a dict with a role, such as reply.message, "
                f"not {message!r:.80}"
            )
    if messages[-1]["role"] == "assistant":
        raise ValueError(
            "the last message is the assistant's, so there is nothing to reply to; add a message, "
            "or pass its text as prefill= for the model to go on with it"
        )
    return list(messages)
