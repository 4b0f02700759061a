"""The Ray that a run lives on: its own, or one that it joins."""

from contextlib import AbstractContextManager
from typing import Protocol

from agentic_rl.cluster.layout import Layout, Supply
from agentic_rl.devices.rendezvous import Rendezvous


class Site(Protocol):
    @property
    def agent_path(self) -> str:
        """As a rollout worker there must spell it."""
        ...

    def supply(self) -> Supply:
        """Starts nothing."""
        ...

    def running(self, layout: Layout) -> AbstractContextManager[Rendezvous]:
        """Inside this, the process is connected."""
        ...
