"""Requests about one VM, as one of its users."""

from collections.abc import Mapping
from typing import Any

from .._output import Deadline
from .._reply import R
from .._wire import USER_HEADER, header, segment
from .channel import AsyncChannel
from .session import AsyncSession


class AsyncScope:
    def __init__(self, session: AsyncSession, vm: str, user: str | None) -> None:
        self.session = session
        self.route = f"/v1/vms/{segment(vm, 'the id or name of a VM')}"
        self.headers = {} if user is None else {USER_HEADER: header(user, "a user")}

    async def call(
        self,
        kind: type[R],
        method: str,
        route: str,
        body: Mapping[str, Any] | None = None,
        key: str | None = None,
    ) -> R:
        return await self.session.call(kind, method, self.route + route, body, self.headers, key=key)

    async def channel(self, route: str, deadline: Deadline) -> AsyncChannel:
        return await self.session.channel(self.route + route, self.headers, deadline)
