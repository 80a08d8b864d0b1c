"""`ramet.vms` and `ramet.snapshots`."""

import builtins
from collections.abc import Mapping

from typing_extensions import Unpack

from .. import options, replies
from .._reply import Reply
from .._wire import label_filter, segment, with_query
from ..spec import VmSpec, create_body
from .session import AsyncSession, OnUpdate
from .vm import AsyncVm

_PAGE_ENTRIES = 1000


class AsyncVms:
    def __init__(self, session: AsyncSession) -> None:
        self._session = session

    async def create(
        self,
        base: VmSpec | None = None,
        /,
        *,
        on_update: OnUpdate | None = None,
        idempotency_key: str | None = None,
        **fields: Unpack[options.Spec],
    ) -> AsyncVm:
        """Returns when a command can run. The fields go on top of the spec; `on_update` hears of its build."""
        body = create_body(base, fields)
        made = await self._session.call(
            replies.Vm, "POST", "/v1/vms", body, key=idempotency_key, on_update=on_update
        )
        return self.ref(made.id)

    async def get(self, vm: str) -> AsyncVm:
        """The VM that has this id or name now. It is not woken."""
        return self.ref((await self.ref(vm).get_info()).id)

    def ref(self, vm: str) -> AsyncVm:
        """As `get` with no request, which is the way for the holder of a token."""
        return AsyncVm(self._session, vm)

    async def list(
        self, *, state: replies.VmState | None = None, labels: Mapping[str, str] | None = None
    ) -> builtins.list[replies.Vm]:
        vms, cursor = [], None
        while True:
            route = with_query(
                "/v1/vms", limit=_PAGE_ENTRIES, cursor=cursor, state=state, label=label_filter(labels)
            )
            page = await self._session.call(replies.VmList, "GET", route)
            vms += page.vms
            if not (cursor := page.next_cursor):
                return vms

    async def delete(self, vm: str, *, forget: bool = False) -> None:
        await self.ref(vm).delete(forget=forget)


class AsyncSnapshots:
    def __init__(self, session: AsyncSession) -> None:
        self._session = session

    async def create(
        self,
        base: VmSpec | None = None,
        /,
        *,
        on_update: OnUpdate | None = None,
        idempotency_key: str | None = None,
        **fields: Unpack[options.Spec],
    ) -> replies.Snapshot:
        """Builds a spec into a snapshot, and leaves no VM."""
        body = create_body(base, fields)
        return await self._session.call(
            replies.Snapshot, "POST", "/v1/vms/snapshots", body, key=idempotency_key, on_update=on_update
        )

    async def get(self, snapshot: str) -> replies.SnapshotDetails:
        return await self._session.call(replies.SnapshotDetails, "GET", _route(snapshot))

    async def list(
        self, *, labels: Mapping[str, str] | None = None, layers: bool = False
    ) -> builtins.list[replies.Snapshot]:
        snapshots, cursor = [], None
        while True:
            route = with_query(
                "/v1/vms/snapshots",
                limit=_PAGE_ENTRIES,
                cursor=cursor,
                layers=layers,
                label=label_filter(labels),
            )
            page = await self._session.call(replies.SnapshotList, "GET", route)
            snapshots += page.snapshots
            if not (cursor := page.next_cursor):
                return snapshots

    async def delete(self, snapshot: str, *, forget: bool = False) -> None:
        await self._session.call(Reply, "DELETE", with_query(_route(snapshot), forget=forget))


def _route(snapshot: str) -> str:
    return f"/v1/vms/snapshots/{segment(snapshot, 'the id or name of a snapshot')}"
