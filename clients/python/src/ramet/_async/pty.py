"""`vm.pty`: terminals that can be left and joined again. Each user has their own."""

import builtins
import secrets
from collections.abc import AsyncIterator
from typing import Literal

from typing_extensions import Self

from .. import _async_io as io
from .. import replies
from .._output import Cursor, Deadline, Replay
from .._reply import Reply
from .._retry import Backoff
from .._wire import segment, with_query
from ..errors import ConnectionFailedError, RametError
from .channel import AsyncChannel
from .scope import AsyncScope


class AsyncPtySession:
    """As a context manager, it detaches at the end of the block, and the terminal's program runs on."""

    def __init__(self, scope: AsyncScope, session_id: str) -> None:
        self.session_id = session_id
        self.exit_code: int | None = None
        self._scope = scope
        self._route = _route(session_id)
        self._cursor = Cursor()
        self._replay = Replay(self._cursor, 0)
        self._channel: AsyncChannel | None = None
        self._is_cut = False
        self._command_id: str | None = None

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.session_id}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.detach()

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while data := await self.read():
            yield data

    @property
    def missed_bytes(self) -> int:
        """How much output had left the scrollback when it was asked for."""
        return self._cursor.missed_bytes

    async def read(self, timeout: float | None = None) -> bytes:
        """The next output; none once the program has ended or this has detached. A cut connection is made again.

        A suspend raises `VmGoneError`, after which `reconnect` wakes the VM.
        """
        deadline = Deadline(timeout)
        while True:
            if self._is_cut:
                await self._join(self._route, self._scope.session.retries, deadline)
            if not (channel := self._channel):
                return b""
            try:
                message = await channel.receive(deadline)
            except RametError as error:
                if channel is not self._channel:
                    continue  # Another thread or task has detached.
                await self.detach()
                if not isinstance(error, ConnectionFailedError):
                    raise
                self._is_cut = True
                await io.sleep(deadline.within(Backoff(self._scope.session.retries).after(error)))
                continue
            if isinstance(message, bytes):
                if data := self._replay.unseen(message):
                    return data
            elif message.get("type") == "exited":
                self.exit_code = message["exitCode"]
                await self.detach()

    async def write(self, data: str | bytes) -> None:
        await self._attached().write(data)

    async def resize(self, *, cols: int, rows: int) -> None:
        await self._attached().send_event("resize", cols=cols, rows=rows)

    async def signal(self, signal: Literal["SIGINT", "SIGKILL"]) -> None:
        await self._attached().send_event("signal", signal=signal)

    async def detach(self) -> None:
        channel, self._channel, self._is_cut = self._channel, None, False
        if channel:
            await channel.aclose()

    async def reconnect(self) -> None:
        """Joins again, after `detach` or a suspend. Output that has been read is not repeated."""
        await self.detach()
        await self._join(self._route, self._scope.session.retries, Deadline(None))

    async def _join(self, route: str, retries: int, deadline: Deadline) -> Self:
        backoff = Backoff(retries)
        while True:
            try:
                channel = await self._scope.channel(route, deadline)
                greeting = await channel.greeting("sessionInfo", deadline)
            except RametError as error:
                await io.sleep(deadline.within(backoff.after(error)))
            else:
                # A new shell under the same name counts from zero.
                if greeting.get("commandId") != self._command_id:
                    self._cursor, self._command_id = Cursor(), greeting.get("commandId")
                self._replay = Replay(self._cursor, greeting["droppedBytes"])
                self._channel, self._is_cut = channel, False
                return self

    def _attached(self) -> AsyncChannel:
        if not self._channel:
            why = "is not attached; call reconnect" if self.exit_code is None else "has ended"
            raise ConnectionFailedError(f"terminal {self.session_id} {why}")
        return self._channel


class AsyncPty:
    def __init__(self, scope: AsyncScope) -> None:
        self._scope = scope

    async def open(
        self,
        session_id: str | None = None,
        *,
        cols: int | None = None,
        rows: int | None = None,
        exec: str | None = None,
    ) -> AsyncPtySession:
        """Runs the user's shell or `exec` in a new terminal, or joins the running one of that name."""
        # Named here, so that a second try finds the shell of the first. A command may have ended
        # by then and would run again, so it gets one try.
        name = secrets.token_hex(6) if session_id is None else session_id
        retries = self._scope.session.retries if exec is None else 0
        route = with_query("/pty", sessionId=name, cols=cols, rows=rows, exec=exec)
        return await AsyncPtySession(self._scope, name)._join(route, retries, Deadline(None))

    async def attach(
        self, session_id: str, *, cols: int | None = None, rows: int | None = None
    ) -> AsyncPtySession:
        """Joins a terminal that exists. Its scrollback comes first."""
        route = with_query(_route(session_id), cols=cols, rows=rows)
        return await AsyncPtySession(self._scope, session_id)._join(
            route, self._scope.session.retries, Deadline(None)
        )

    async def list(self) -> builtins.list[replies.Session]:
        return (await self._scope.call(replies.SessionList, "GET", "/pty/sessions")).sessions

    async def close(self, session_id: str) -> None:
        """Ends the terminal's program."""
        await self._scope.call(Reply, "DELETE", _route(session_id))


def _route(session_id: str) -> str:
    return f"/pty/sessions/{segment(session_id, 'the id of a terminal')}"
