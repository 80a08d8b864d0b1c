"""What the blocking client does differently from the asyncio one. `_async_io` has the same names."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from time import sleep
from typing import Any

from websockets.sync import client
from websockets.sync.client import ClientConnection

__all__ = ["ClientConnection", "Timeout", "connect", "receive", "sleep", "to_thread"]

Timeout = TimeoutError


def connect(url: str, path: str | None, **options: Any) -> AbstractContextManager[Any]:
    return client.unix_connect(path, url, **options) if path else client.connect(url, **options)


def receive(connection: ClientConnection, timeout: float | None) -> str | bytes:
    return connection.recv(timeout)


def to_thread(function: Callable[..., None], *arguments: Any) -> None:
    function(*arguments)
