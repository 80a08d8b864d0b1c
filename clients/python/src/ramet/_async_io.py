"""What the asyncio client does differently from the blocking one. `_sync_io` has the same names."""

import asyncio
from asyncio import sleep, to_thread
from contextlib import AbstractAsyncContextManager
from typing import Any

from websockets.asyncio import client
from websockets.asyncio.client import ClientConnection

__all__ = ["ClientConnection", "Timeout", "connect", "receive", "sleep", "to_thread"]

# Before Python 3.11 it is not the built-in one.
Timeout = asyncio.TimeoutError


def connect(url: str, path: str | None, **options: Any) -> AbstractAsyncContextManager[ClientConnection]:
    return client.unix_connect(path, url, **options) if path else client.connect(url, **options)


async def receive(connection: ClientConnection, timeout: float | None) -> str | bytes:
    return await asyncio.wait_for(connection.recv(), timeout)
