"""Requests to one daemon: their keys, their retries and their errors."""

import socket
import uuid
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import AsyncExitStack, ExitStack, aclosing, contextmanager
from typing import Any

import httpx
from websockets.exceptions import InvalidStatus, WebSocketException

from .. import _async_io as io
from .. import replies
from .._endpoint import CONNECT_SECONDS, Endpoint, socket_path, start_daemon
from .._output import Deadline
from .._reply import R, Reply, parse
from .._retry import Backoff
from .._wire import failure, header, json_object, no_answer, refusal, to_wire
from ..errors import ConnectionFailedError, ProtocolError, RametError
from .channel import AsyncChannel

OnUpdate = Callable[[replies.Update], object]
_MAX_RECEIVED_MESSAGE_BYTES = 8 << 20


class _Line(Reply):
    update: replies.Update


class AsyncSession:
    def __init__(self, endpoint: Endpoint, timeout: float | None, retries: int) -> None:
        self.retries = retries
        self._endpoint = endpoint
        self._timeout = timeout
        self._held = ExitStack()
        self._path = self._held.enter_context(socket_path(endpoint.home)) if endpoint.home else None
        self._may_be_down = True
        transport = httpx.AsyncHTTPTransport(
            uds=self._path,
            # Loading certificates is slow, and an http:// URL has no use for them.
            verify=endpoint.tls or False,
            proxy=endpoint.proxy,
            # However many commands are being waited for, the next request goes at once.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=16),
            socket_options=[(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)],
        )
        timeouts = httpx.Timeout(timeout, connect=CONNECT_SECONDS)
        self._http = httpx.AsyncClient(transport=transport, timeout=timeouts, trust_env=False)

    async def aclose(self) -> None:
        await self._http.aclose()
        self._held.close()

    async def call(
        self,
        kind: type[R],
        method: str,
        route: str,
        body: Mapping[str, Any] | None = None,
        headers: Mapping[str, str] | None = None,
        *,
        key: str | None = None,
        on_update: OnUpdate | None = None,
    ) -> R:
        """Every try has the same idempotency key, so the daemon carries the request out once."""
        headers = dict(headers or {})
        if method != "GET":
            headers["Idempotency-Key"] = (
                str(uuid.uuid4()) if key is None else header(key, "an idempotency key")
            )
        if on_update:
            headers["Accept"] = "application/x-ndjson"
        backoff = Backoff(self.retries)
        while True:
            try:
                async with aclosing(await self.send(method, route, body, headers)) as response:
                    if on_update:
                        return parse(kind, await self._follow(response, on_update))
                    return parse(kind, json_object(await self._read(response)))
            except RametError as error:
                await io.sleep(backoff.after(error))

    async def _follow(self, response: httpx.Response, on_update: OnUpdate) -> Any:
        async for line in self.lines(response):
            if line.get("type") == "done":
                return line.get("result")
            if line.get("type") == "failed":
                raise failure(line)
            try:
                update = parse(_Line, {"update": line}).update
            except ProtocolError:
                continue  # A newer daemon's kind of update.
            on_update(update)
        raise ConnectionFailedError("the connection to the daemon closed before its answer")

    async def send(
        self, method: str, route: str, body: Mapping[str, Any] | None, headers: Mapping[str, str]
    ) -> httpx.Response:
        """One try. Its reply is a success, whose body the caller reads or closes."""
        endpoint = await self._reach()
        headers = {**endpoint.headers(), **headers}
        request = self._http.build_request(method, endpoint.url + route, json=to_wire(body), headers=headers)
        with self._expecting_answer():
            response = await self._http.send(request, stream=True)
        if not response.is_success:
            raise refusal(response.status_code, await self._read(response))
        return response

    async def _read(self, response: httpx.Response) -> bytes:
        async with aclosing(response):
            with self._expecting_answer():
                return await response.aread()

    async def lines(self, response: httpx.Response) -> AsyncIterator[dict[str, Any]]:
        """httpx's own lines also end at characters that JSON leaves unescaped, such as U+2028."""
        rest = b""
        with self._expecting_answer():
            async for chunk in response.aiter_bytes():
                *whole, rest = (rest + chunk).split(b"\n")
                for line in whole:
                    if line.strip():
                        yield json_object(line)

    async def channel(self, route: str, headers: Mapping[str, str], deadline: Deadline) -> AsyncChannel:
        """One try at a WebSocket."""
        timeout = deadline.left() or self._timeout
        held = AsyncExitStack()
        try:
            endpoint = await self._reach()
            connecting = io.connect(
                "ws" + endpoint.url.removeprefix("http") + route,
                self._path,
                additional_headers={**endpoint.headers(), **headers},
                ssl=endpoint.tls,
                proxy=endpoint.proxy,
                compression=None,
                max_size=_MAX_RECEIVED_MESSAGE_BYTES,
                # The daemon wakes the VM before it answers.
                open_timeout=timeout,
                # A pong waits behind output that the caller has yet to read.
                ping_timeout=None,
                close_timeout=2,
            )
            return AsyncChannel(await held.enter_async_context(connecting), held)
        except InvalidStatus as error:
            raise refusal(error.response.status_code, bytes(error.response.body)) from None
        except (OSError, WebSocketException, io.Timeout) as error:
            deadline.left()  # Raises if it was the caller's own time that ran out.
            raise self._no_answer(error) from error

    async def _reach(self) -> Endpoint:
        endpoint = self._endpoint
        if self._may_be_down and endpoint.home and self._path:
            await io.to_thread(start_daemon, endpoint.home, self._path)
            self._may_be_down = False
        return endpoint

    @contextmanager
    def _expecting_answer(self) -> Iterator[None]:
        try:
            yield
        except httpx.RequestError as error:
            raise self._no_answer(error) from error

    def _no_answer(self, error: Exception) -> ConnectionFailedError:
        self._may_be_down = True
        return no_answer(error, str(self._endpoint))
