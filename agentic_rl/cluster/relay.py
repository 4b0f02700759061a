"""Calling the actors of a few nodes through one, so that the driver makes few calls."""

import asyncio
import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from agentic_rl.cluster.actor import Actor, Call, all_answers

# At 1,024 devices, the driver and each relay then make equally many calls, which is quickest.
_NODES_A_RELAY = 4


class RelayActor:
    """The node's side. It fails as soon as one call does, and with that call's error."""

    def __init__(self) -> None:
        self._actors: dict[str, Actor] = {}
        self._passed_on, self._turn = 0, asyncio.Condition()

    async def relay(
        self,
        number: int,
        after: int,
        new: dict[str, Actor],
        method: Any,
        calls: list[tuple[str, tuple[Any, ...]]],
    ) -> list[Any]:
        """Ray may reorder an async actor's calls, and all ranks must take theirs in one order."""
        async with self._turn:
            await self._turn.wait_for(lambda: self._passed_on >= after)
            self._passed_on = max(self._passed_on, number)
            self._turn.notify_all()
        self._actors |= new
        return await all_answers(self._actors[key].call(method, *args) for key, args in calls)


@dataclass(eq=False)
class NodeRelay:
    """The driver's side. It counts each actor's calls and answers, as a direct call does."""

    node: Actor  # a `RelayActor`
    _known: set[str] = field(default_factory=set, init=False)  # a handle is slow to send
    _numbers: "itertools.count[int]" = field(default_factory=lambda: itertools.count(1), init=False)
    _unanswered: set[int] = field(default_factory=set, init=False)

    async def call_each(self, method: Any, calls: list[Call]) -> list[Any]:
        """It is never withdrawn, as the other nodes' actors may already be waiting for these."""
        return await asyncio.shield(self._call_each(method, calls))

    async def _call_each(self, method: Any, calls: list[Call]) -> list[Any]:
        number, after = next(self._numbers), max(self._unanswered, default=0)
        keyed = [(_key(actor), args) for actor, args in calls]
        new = {_key(actor): actor for actor, _ in calls if _key(actor) not in self._known}
        self._unanswered.add(number)
        for actor, _ in calls:
            actor.calls += 1
        try:
            answers = await self.node.call(RelayActor.relay, number, after, new, method, keyed)
        finally:
            self._unanswered.remove(number)
            for actor, _ in calls:
                actor.answers += 1
        self._known.update(new)
        return answers


def relays_of(nodes: Mapping[str, Actor]) -> dict[str, NodeRelay]:
    """Returns each node's relay, by node id. Neighbours share the first one's."""
    firsts = [NodeRelay(node) for node in list(nodes.values())[::_NODES_A_RELAY]]
    return {node_id: firsts[number // _NODES_A_RELAY] for number, node_id in enumerate(nodes)}


def _key(actor: Actor) -> str:
    return str(actor.handle._actor_id)
