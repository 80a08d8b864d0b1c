"""The client."""

import os

from typing_extensions import Self

from .. import replies
from .._endpoint import find
from .._wire import milliseconds
from .access import AsyncIdentities, AsyncTokens
from .session import AsyncSession
from .vms import AsyncSnapshots, AsyncVms


class AsyncRamet:
    """A client of one daemon: the one at `url`, or else the local one, which the first request starts.

    `url`, `api_key` and `ca_file` default to RAMET_URL, RAMET_API_KEY and RAMET_CA_FILE. `api_key` may be
    a token. `timeout` is how many seconds the daemon may be silent in one try; by default there is no
    limit, since commands and builds take as long as they take.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        api_key: str | None = None,
        ca_file: str | os.PathLike[str] | None = None,
        timeout: float | None = None,
        max_retries: int = 6,
    ) -> None:
        milliseconds(timeout)
        if max_retries < 0:
            raise ValueError(f"max_retries must be 0 or more, not {max_retries}")
        self._session = AsyncSession(find(url, api_key, ca_file), timeout, max_retries)
        self.vms = AsyncVms(self._session)
        self.snapshots = AsyncSnapshots(self._session)
        self.tokens = AsyncTokens(self._session)
        self.identities = AsyncIdentities(self._session)

    async def status(self) -> replies.DaemonStatus:
        return await self._session.call(replies.DaemonStatus, "GET", "/v1/status")

    async def aclose(self) -> None:
        """Closes the connections. VMs are left as they are."""
        await self._session.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *error: object) -> None:
        await self.aclose()
