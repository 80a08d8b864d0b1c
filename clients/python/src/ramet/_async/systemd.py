"""`vm.systemd`: the services of a guest that has systemd."""

import builtins

from typing_extensions import Unpack

from .. import options, replies
from .._wire import segment, with_query
from ..errors import ServiceFailedError
from .scope import AsyncScope


class AsyncSystemd:
    """What systemd reports as failed is raised, as `ServiceFailedError`."""

    def __init__(self, scope: AsyncScope) -> None:
        self._scope = scope

    async def create(self, **service: Unpack[options.Service]) -> None:
        """Installs a service, and waits until it has started. One that fails stays installed."""
        added = await self._scope.call(replies.AddedService, "POST", "/systemd/services", service)
        if not added.success:
            raise ServiceFailedError(added.message)

    async def delete(self, name: str) -> None:
        deleted = await self._scope.call(replies.DeletedService, "DELETE", _route(name))
        if not deleted.success:
            raise ServiceFailedError(deleted.message)

    async def list(self) -> builtins.list[replies.ServiceStatus]:
        return (await self._scope.call(replies.ServiceList, "GET", "/systemd/services")).services

    async def status(self, name: str) -> replies.ServiceStatus:
        return await self._scope.call(replies.ServiceStatus, "GET", f"{_route(name)}/status")

    async def logs(
        self, name: str, *, lines: int | None = None, since: str | None = None
    ) -> builtins.list[replies.ServiceLogEntry]:
        route = with_query(f"{_route(name)}/logs", lines=lines, since=since)
        return (await self._scope.call(replies.ServiceLogs, "GET", route)).logs

    async def start(self, *names: str) -> None:
        await self._each("start", names)

    async def stop(self, *names: str) -> None:
        await self._each("stop", names)

    async def restart(self, *names: str) -> None:
        await self._each("restart", names)

    async def _each(self, verb: str, names: tuple[str, ...]) -> None:
        body = {"services": [{"id": name} for name in names]}
        reply = await self._scope.call(replies.ServiceResults, "POST", f"/systemd/{verb}", body)
        if failed := [f"{each.service_id}: {each.message}" for each in reply.results if not each.success]:
            raise ServiceFailedError("\n".join(failed))


def _route(name: str) -> str:
    return f"/systemd/services/{segment(name, 'the name of a service')}"
