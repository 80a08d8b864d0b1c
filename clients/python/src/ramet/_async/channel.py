"""A WebSocket to the daemon, which carries bytes and JSON events."""

import json
from contextlib import AsyncExitStack
from typing import Any

from websockets.exceptions import ConnectionClosed

from .. import _async_io as io
from .._output import TIME_IS_UP, Deadline
from .._wire import MAX_MESSAGE_BYTES, failure, json_object
from ..errors import ConnectionFailedError, ProtocolError


class AsyncChannel:
    def __init__(self, connection: io.ClientConnection, held: AsyncExitStack) -> None:
        self._connection = connection
        self._held = held

    async def greeting(self, kind: str, deadline: Deadline) -> dict[str, Any]:
        """The first event. With any other, the channel is closed."""
        try:
            event = await self.receive(deadline)
            if isinstance(event, bytes) or event.get("type") != kind:
                raise ProtocolError(f"the daemon's first message is not {kind}")
        except BaseException:
            await self.aclose()
            raise
        return event

    async def receive(self, deadline: Deadline) -> bytes | dict[str, Any]:
        """An error event is raised."""
        try:
            message = await io.receive(self._connection, deadline.left())
        except io.Timeout:
            raise TimeoutError(TIME_IS_UP) from None
        except ConnectionClosed as error:
            raise ConnectionFailedError(f"the connection to the daemon closed: {error}") from error
        if isinstance(message, bytes):
            return message
        event = json_object(message)
        if event.get("type") == "error":
            raise failure(event)
        return event

    async def write(self, data: str | bytes) -> None:
        data = data.encode() if isinstance(data, str) else data
        for start in range(0, len(data), MAX_MESSAGE_BYTES):
            await self._send(data[start : start + MAX_MESSAGE_BYTES])

    async def send_event(self, kind: str, **fields: Any) -> None:
        await self._send(json.dumps({"type": kind, **fields}))

    async def _send(self, message: str | bytes) -> None:
        try:
            await self._connection.send(message)
        except ConnectionClosed as error:
            raise ConnectionFailedError(f"cannot send input, as the connection is closed: {error}") from error

    async def aclose(self) -> None:
        await self._held.aclose()
