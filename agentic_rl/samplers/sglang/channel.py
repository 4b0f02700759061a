"""Messages between the sampler and its engine's process, over a socket that only they hold."""

import asyncio
import pickle
import socket
from dataclasses import dataclass
from typing import Any

_HEADER_BYTES = 8
_PROTOCOL = 5  # the two may run different releases of Python


@dataclass(frozen=True)
class Channel:
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    @classmethod
    async def over(cls, end: socket.socket) -> "Channel":
        return cls(*await asyncio.open_connection(sock=end))

    def send(self, *message: Any) -> None:
        if not self.writer.is_closing():  # `receive` reports that
            data = pickle.dumps(message, _PROTOCOL)
            self.writer.write(len(data).to_bytes(_HEADER_BYTES, "big") + data)

    async def receive(self) -> tuple[Any, ...] | None:
        """Returns None once the other side is gone."""
        try:
            size = int.from_bytes(await self.reader.readexactly(_HEADER_BYTES), "big")
            data = await self.reader.readexactly(size)
        except (asyncio.IncompleteReadError, ConnectionError):
            return None
        return pickle.loads(data)
