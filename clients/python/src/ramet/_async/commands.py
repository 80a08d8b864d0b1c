"""`vm.commands`: commands that run in the background, and belong to the guest."""

import builtins
from collections.abc import AsyncGenerator, AsyncIterator, Mapping

from typing_extensions import Self

from .. import _async_io as io
from .. import options, replies
from .._output import Cursor, Deadline, Output, Replay
from .._reply import Reply
from .._retry import Backoff
from .._wire import given, milliseconds, segment, with_query
from ..errors import RametError, VmGoneError
from .channel import AsyncChannel
from .scope import AsyncScope

_STDERR = b"\x02"
_SIGTERM = 15


class AsyncAttachment:
    """One connection to a command. A command whose output is not read waits until it is."""

    def __init__(self, channel: AsyncChannel, replay: Replay) -> None:
        self.exit_code: int | None = None
        self._channel = channel
        self._replay = replay

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.detach()

    async def detach(self) -> None:
        await self._channel.aclose()

    async def write(self, data: str | bytes) -> None:
        """Input, for a command that was started with `stdin=True`."""
        await self._channel.write(data)

    async def end_input(self) -> None:
        await self._channel.send_event("end")

    async def read(self, timeout: float | None = None) -> Output | None:
        """The next output, or None once the command has ended."""
        deadline = Deadline(timeout)
        while self.exit_code is None:
            message = await self._channel.receive(deadline)
            if isinstance(message, bytes):
                if data := self._replay.unseen(message[1:]):
                    return self._replay.cursor.output("stderr" if message[:1] == _STDERR else "stdout", data)
            elif message.get("type") == "exited":
                self.exit_code = message["exitCode"]
        return None

    async def __aiter__(self) -> AsyncIterator[Output]:
        while output := await self.read():
            yield output


class AsyncCommand:
    def __init__(self, scope: AsyncScope, id: str, position: int = 0) -> None:
        if position < 0:
            raise ValueError(f"a position is a number of bytes, not {position}")
        self.id = id
        self._scope = scope
        self._route = f"/commands/{segment(id, 'the id of a command')}"
        self._cursor = Cursor(position)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}>"

    @property
    def position(self) -> int:
        """Where the next `follow` or `attach` begins. Give it to `commands.ref` to go on in another process."""
        return self._cursor.position

    @property
    def missed_bytes(self) -> int:
        """How much output the guest no longer had when it was asked for."""
        return self._cursor.missed_bytes

    def follow(self, *, timeout: float | None = None, wake: bool = False) -> AsyncGenerator[Output, None]:
        """The output that has not been given yet, up to the command's end. A cut connection is made again.

        A suspend raises `VmGoneError`, since going on would undo it. With `wake`, or by following again,
        the VM is woken.
        """
        return self._follow(self._cursor, Deadline(timeout), wake)

    async def _follow(self, cursor: Cursor, deadline: Deadline, wake: bool) -> AsyncGenerator[Output, None]:
        backoff = Backoff(self._scope.session.retries)
        while True:
            try:
                async with await self._attach(cursor, deadline) as attachment:
                    backoff.reset()
                    while output := await attachment.read(deadline.left()):
                        yield output
                    return
            except RametError as error:
                # After a rollback or a boot, the position would be one in some other output.
                if not (wake and isinstance(error, VmGoneError) and error.message.endswith("was suspended")):
                    await io.sleep(deadline.within(backoff.after(error)))

    async def attach(self) -> AsyncAttachment:
        """Input and output on one connection, which is not made again, as input could be lost."""
        return await self._attach(self._cursor, Deadline(None))

    async def _attach(self, cursor: Cursor, deadline: Deadline) -> AsyncAttachment:
        channel = await self._scope.channel(f"{self._route}/attach", deadline)
        started = await channel.greeting("started", deadline)
        return AsyncAttachment(channel, Replay(cursor, started["droppedBytes"]))

    async def output(self, *, encoding: options.Encoding | None = None) -> replies.CommandOutput:
        """The newest 1 MiB of output, and an `exit_code` that is None while it runs."""
        return await self._scope.call(
            replies.CommandOutput, "GET", with_query(self._route, encoding=encoding)
        )

    async def wait(
        self, *, timeout: float | None = None, wake: bool = False, encoding: options.Encoding | None = None
    ) -> replies.CommandOutput:
        """Its `output` once it has ended."""
        async for _ in self._follow(Cursor(), Deadline(timeout), wake):
            pass
        return await self.output(encoding=encoding)

    async def kill(self, signal: int = _SIGTERM) -> None:
        """Signals its process group. The numbers are Linux's."""
        await self._scope.call(Reply, "POST", f"{self._route}/signal", {"signal": signal})


class AsyncCommands:
    def __init__(self, scope: AsyncScope) -> None:
        self._scope = scope

    async def start(
        self,
        command: options.Program,
        *,
        workdir: str | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
        stdin: bool = False,
        idempotency_key: str | None = None,
    ) -> AsyncCommand:
        """As `vm.exec`, but it returns once the command runs."""
        body = given(
            command=command, workdir=workdir, env=env, timeout_ms=milliseconds(timeout), stdin=stdin or None
        )
        started = await self._scope.call(replies.StartedCommand, "POST", "/commands", body, idempotency_key)
        return self.ref(started.id)

    def ref(self, id: str, *, position: int = 0) -> AsyncCommand:
        """A command keeps its id in forks and snapshots."""
        return AsyncCommand(self._scope, id, position)

    async def list(self) -> builtins.list[replies.Command]:
        """Those that run, and the last 64 that ended."""
        return (await self._scope.call(replies.CommandList, "GET", "/commands")).commands
