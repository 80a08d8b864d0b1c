"""`ramet.tokens` and `ramet.identities`: letting others into some VMs."""

import builtins

from typing_extensions import Unpack

from .. import options, replies
from .._reply import Reply
from .._wire import segment
from .session import AsyncSession

_IDENTITIES = "/identity/v1/identities"


class AsyncTokens:
    def __init__(self, session: AsyncSession) -> None:
        self._session = session

    async def create(self, **fields: Unpack[options.CreateToken]) -> replies.NewToken:
        """A token with an identity of its own. Its secret, `token`, is never shown again."""
        return await self._session.call(replies.NewToken, "POST", "/v1/tokens", fields)

    async def list(self) -> builtins.list[replies.Token]:
        return (await self._session.call(replies.TokenList, "GET", "/v1/tokens")).tokens

    async def revoke(self, token: str) -> None:
        """Takes its id or its secret, and ends its open connections."""
        await self._session.call(Reply, "DELETE", f"/v1/tokens/{segment(token, 'the id of a token')}")


class AsyncIdentityTokens:
    def __init__(self, session: AsyncSession, identity_route: str) -> None:
        self._session = session
        self._route = f"{identity_route}/tokens"

    async def create(self, **fields: Unpack[options.AddToken]) -> replies.NewToken:
        return await self._session.call(replies.NewToken, "POST", self._route, fields)

    async def list(self) -> builtins.list[replies.Token]:
        return (await self._session.call(replies.TokenList, "GET", self._route)).tokens

    async def revoke(self, token: str) -> None:
        await self._session.call(Reply, "DELETE", f"{self._route}/{segment(token, 'the id of a token')}")


class AsyncGrants:
    """Without `allowed_users`, a grant allows every user, root too."""

    def __init__(self, session: AsyncSession, identity_route: str) -> None:
        self._session = session
        self._route = f"{identity_route}/permissions/vm"

    async def grant(self, vm: str, **fields: Unpack[options.SetGrant]) -> replies.Grant:
        return await self._session.call(replies.Grant, "POST", self._of(vm), fields)

    async def update(self, vm: str, **fields: Unpack[options.SetGrant]) -> replies.Grant:
        return await self._session.call(replies.Grant, "PUT", self._of(vm), fields)

    async def revoke(self, vm: str) -> None:
        await self._session.call(Reply, "DELETE", self._of(vm))

    async def list(self) -> builtins.list[replies.Grant]:
        return (await self._session.call(replies.GrantList, "GET", self._route)).permissions

    def _of(self, vm: str) -> str:
        return f"{self._route}/{segment(vm, 'the id or name of a VM')}"


class AsyncPermissions:
    def __init__(self, vms: AsyncGrants) -> None:
        self.vms = vms


class AsyncIdentity:
    """Whoever holds one of its tokens may do what it is granted now."""

    def __init__(self, session: AsyncSession, id: str) -> None:
        self.id = id
        self._session = session
        self._route = f"{_IDENTITIES}/{segment(id, 'the id of an identity')}"
        self.tokens = AsyncIdentityTokens(session, self._route)
        self.permissions = AsyncPermissions(AsyncGrants(session, self._route))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}>"

    async def delete(self) -> None:
        await self._session.call(Reply, "DELETE", self._route)


class AsyncIdentities:
    def __init__(self, session: AsyncSession) -> None:
        self._session = session

    async def create(self) -> AsyncIdentity:
        return self.ref((await self._session.call(replies.Identity, "POST", _IDENTITIES)).id)

    def ref(self, id: str) -> AsyncIdentity:
        return AsyncIdentity(self._session, id)

    async def list(self) -> builtins.list[replies.Identity]:
        """Without those that `tokens.create` made."""
        return (await self._session.call(replies.IdentityList, "GET", _IDENTITIES)).identities

    async def delete(self, id: str) -> None:
        await self.ref(id).delete()
