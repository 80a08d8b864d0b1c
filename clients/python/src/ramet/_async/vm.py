"""One VM."""

from collections.abc import Mapping
from typing import overload

from typing_extensions import Self, Unpack

from .. import options, replies
from .._reply import Reply
from .._wire import given, header, milliseconds, with_query
from ..errors import CommandFailedError, VmNotFoundError
from .commands import AsyncCommands
from .files import AsyncFiles
from .pty import AsyncPty
from .scope import AsyncScope
from .session import AsyncSession
from .systemd import AsyncSystemd

_QUOTED_CHARS = 1000


class AsyncVm:
    """A handle that holds no state. Commands, files and terminals wake a VM that is suspended.

    As a context manager, it deletes the VM at the end of the block.
    """

    def __init__(self, session: AsyncSession, id: str, user: str | None = None) -> None:
        self.id = id
        self._user = user
        self._scope = AsyncScope(session, id, user)
        self.commands = AsyncCommands(self._scope)
        self.fs = AsyncFiles(self._scope)
        self.pty = AsyncPty(self._scope)
        self.systemd = AsyncSystemd(self._scope)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}{f' as {self._user}' if self._user else ''}>"

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        try:
            await self.delete()
        except VmNotFoundError:
            pass

    def user(self, user: str) -> Self:
        """The same VM, with the rights of `USER[:GROUP]`."""
        return type(self)(self._scope.session, self.id, header(user, "a user"))

    async def exec(
        self,
        command: options.Program,
        *,
        workdir: str | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
        encoding: options.Encoding | None = None,
        check: bool = False,
        rollback_on_failure: bool = False,
        retries: int | None = None,
        backoff: float | None = None,
        idempotency_key: str | None = None,
    ) -> replies.ExecResult:
        """Runs a shell command, or a list of a program and its arguments, to its end, and never twice.

        After `timeout` seconds it is killed, with status 124. With `check`, any status but 0 is raised.
        Each of `retries` starts from the same checkpoint, the first after `backoff` seconds.
        """
        body = given(
            command=command,
            workdir=workdir,
            env=env,
            timeout_ms=milliseconds(timeout),
            encoding=encoding,
            rollback_on_failure=rollback_on_failure or None,
            retries=retries,
            backoff_ms=0 if backoff == 0 else milliseconds(backoff),
        )
        result = await self._scope.call(replies.ExecResult, "POST", "/exec-await", body, idempotency_key)
        if check and result.exit_code != 0:
            end = "timed out" if result.timed_out else f"ended with status {result.exit_code}"
            said = result.stderr[-_QUOTED_CHARS:].strip()
            error = CommandFailedError(f"the command {end} in {self.id}{said and ': '}{said}")
            error.result = result
            raise error
        return result

    @overload
    async def fork(self, *, idempotency_key: str | None = None) -> Self: ...
    @overload
    async def fork(self, count: int, *, idempotency_key: str | None = None) -> list[Self]: ...
    async def fork(
        self, count: int | None = None, *, idempotency_key: str | None = None
    ) -> Self | list[Self]:
        """One running copy or, with a count, a list of them. All are made, or none."""
        made = await self._scope.call(replies.Forks, "POST", "/fork", given(count=count), idempotency_key)
        forks = [type(self)(self._scope.session, fork.id, self._user) for fork in made.forks]
        return forks[0] if count is None else forks

    async def snapshot(
        self, *, idempotency_key: str | None = None, **fields: Unpack[options.SnapshotVm]
    ) -> replies.Snapshot:
        return await self._scope.call(replies.Snapshot, "POST", "/snapshot", fields, idempotency_key)

    async def checkpoint(
        self, label: str | None = None, *, idempotency_key: str | None = None
    ) -> replies.Snapshot:
        """A snapshot that belongs to the VM, and that a crash goes back to."""
        body = given(label=label)
        return await self._scope.call(replies.Snapshot, "POST", "/checkpoint", body, idempotency_key)

    async def race(
        self,
        *commands: options.Program,
        workdir: str | None = None,
        env: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> replies.RaceResult:
        """Runs each command in a fork. The VM takes over the state of the first that succeeds."""
        body = given(
            commands=commands, user=self._user, workdir=workdir, env=env, timeout_ms=milliseconds(timeout)
        )
        return await self._scope.call(replies.RaceResult, "POST", "/race", body)

    async def set_budget(self, **limits: Unpack[options.ChangeBudget]) -> replies.Budget:
        """Changes the limits that it names. `None` removes one."""
        return await self._scope.call(replies.Budget, "PATCH", "/budget", limits)

    async def rollback(self, snapshot: str | replies.Snapshot) -> replies.Vm:
        body = {"snapshot_id": snapshot.id if isinstance(snapshot, replies.Snapshot) else snapshot}
        return await self._scope.call(replies.Vm, "POST", "/rollback", body)

    async def signal(
        self, name: str, data: str | None = None, *, idempotency_key: str | None = None
    ) -> replies.SignaledVm:
        """Answers one `ramet-guest wait NAME`, now or to come, and wakes the VM."""
        body = given(name=name, data=data)
        return await self._scope.call(replies.SignaledVm, "POST", "/signal", body, idempotency_key)

    async def get_info(self) -> replies.Vm:
        return await self._scope.call(replies.Vm, "GET", "")

    async def start(self, **fields: Unpack[options.StartVm]) -> replies.Vm:
        return await self._scope.call(replies.Vm, "POST", "/start", fields)

    async def suspend(self) -> replies.SuspendedVm:
        return await self._scope.call(replies.SuspendedVm, "POST", "/suspend")

    async def stop(self) -> replies.StoppedVm:
        """Shuts the guest down, and keeps its disk."""
        return await self._scope.call(replies.StoppedVm, "POST", "/stop")

    async def kill(self) -> replies.Vm:
        """Cuts the guest's power, and keeps its disk."""
        return await self._scope.call(replies.Vm, "POST", "/kill")

    async def wait_for_exit(self, **fields: Unpack[options.AwaitVm]) -> replies.ExitedVm:
        """Returns once the VM is stopped or deleted."""
        return await self._scope.call(replies.ExitedVm, "POST", "/await", fields)

    async def delete(self, *, forget: bool = False) -> None:
        """`forget` cancels `recreate`."""
        await self._scope.call(Reply, "DELETE", with_query("", forget=forget))

    async def update(self, **fields: Unpack[options.ChangeVm]) -> replies.Vm:
        return await self._scope.call(replies.Vm, "PATCH", "", fields)

    async def resize(self, **fields: Unpack[options.ResizeVm]) -> replies.Vm:
        return await self._scope.call(replies.Vm, "POST", "/resize", fields)

    async def publish(
        self, port: int, *, host_port: int | None = None, host_address: str | None = None
    ) -> replies.Port:
        body = given(port=port, host_port=host_port, host_address=host_address)
        return await self._scope.call(replies.Port, "POST", "/ports", body)

    async def unpublish(self, port: int) -> None:
        await self._scope.call(Reply, "DELETE", f"/ports/{port:d}")

    async def history(self, *kinds: replies.EventKind, after: int = 0) -> list[replies.Event]:
        """All that is kept of what has happened to the VM, oldest first, or only the events of some kinds."""
        events: list[replies.Event] = []
        while True:
            route = with_query("/history", kind=",".join(kinds) or None, after=after)
            page = await self._scope.call(replies.History, "GET", route)
            events += page.events
            if not page.has_more:
                return events
            after = page.last_id

    async def logs(self) -> str:
        """The guest's console."""
        return (await self._scope.call(replies.VmLogs, "GET", "/logs")).console
