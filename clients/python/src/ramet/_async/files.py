"""`vm.fs`: the guest's files. A relative path starts where commands do, and `~` is the user's home."""

import base64
import os
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any

from .. import replies
from .._reply import Reply, parse
from .._wire import GuestPath, failure, given, segment, with_query
from ..errors import BadRequestError, ConnectionFailedError, NotFoundError
from ..spec import file_fields
from .scope import AsyncScope


class _Found(Reply):
    content: str | None = None
    encoding: replies.Encoding = "utf8"
    files: list[replies.DirectoryEntry] | None = None


class AsyncFiles:
    def __init__(self, scope: AsyncScope) -> None:
        self._scope = scope

    async def read_bytes(self, path: GuestPath) -> bytes:
        found = await self._scope.call(_Found, "GET", _route("files", path))
        if found.content is None:
            raise BadRequestError(f"cannot read {path}: it is a directory")
        return base64.b64decode(found.content) if found.encoding == "base64" else found.content.encode()

    async def read_text(self, path: GuestPath, *, encoding: str = "utf-8", errors: str = "strict") -> str:
        return (await self.read_bytes(path)).decode(encoding, errors)

    async def write_bytes(
        self, path: GuestPath, data: bytes, *, mode: int | None = None, owner: str | None = None
    ) -> None:
        """Replaces the file in one step, and makes the directories that are missing."""
        await self._scope.call(Reply, "PUT", _route("files", path), file_fields(data, mode, owner))

    async def write_text(
        self, path: GuestPath, text: str, *, mode: int | None = None, owner: str | None = None
    ) -> None:
        # As base64, since JSON's escapes could make a file within the limit too large a request.
        await self.write_bytes(path, text.encode(), mode=mode, owner=owner)

    async def read_dir(self, path: GuestPath) -> list[replies.DirectoryEntry]:
        found = await self._scope.call(_Found, "GET", _route("files", path))
        if found.files is None:
            raise BadRequestError(f"cannot list {path}: it is not a directory")
        return found.files

    async def stat(self, path: GuestPath) -> replies.FileStatus:
        return await self._scope.call(replies.FileStatus, "GET", _route("stat", path))

    async def exists(self, path: GuestPath) -> bool:
        try:
            await self.stat(path)
        except NotFoundError as error:
            # Its subclasses are about the VM.
            if error.code != NotFoundError.code:
                raise
            return False
        except BadRequestError as error:
            # ENOTDIR: something on the way is a file.
            if "(os error 20)" not in str(error):
                raise
            return False
        return True

    async def mkdir(self, path: GuestPath, *, recursive: bool = False) -> None:
        await self._scope.call(Reply, "POST", _route("mkdir", path), {"recursive": recursive})

    async def remove(self, path: GuestPath, *, recursive: bool = False) -> None:
        await self._scope.call(Reply, "DELETE", with_query(_route("files", path), recursive=recursive))

    @asynccontextmanager
    async def watch(
        self, path: GuestPath | None = None, *, recursive: bool = True, timeout_seconds: int | None = None
    ) -> AsyncIterator[AsyncIterator[replies.FileChange]]:
        """Gives every change from the start of the block on, and keeps the VM awake.

        It is never tried again, since changes would be missed in between.
        """
        scope = self._scope
        path = None if path is None else os.fspath(path)
        body = given(path=path, recursive=recursive, timeout_seconds=timeout_seconds)
        response = await scope.session.send("POST", f"{scope.route}/watch-files", body, scope.headers)
        async with aclosing(response):
            yield _changes(scope.session.lines(response))


async def _changes(source: AsyncIterator[dict[str, Any]]) -> AsyncIterator[replies.FileChange]:
    async for line in source:
        if line.get("eventType") != "end":
            yield parse(replies.FileChange, line)
        elif line.get("code"):
            raise failure(line)
        else:
            return
    raise ConnectionFailedError("the connection to the daemon closed during a watch")


def _route(verb: str, path: GuestPath) -> str:
    escaped = segment(path, "a path")
    # Without the mark, a route's path starts at the root.
    mark = "" if os.fspath(path).startswith(("/", "~")) else ".%2F"
    return f"/{verb}/{mark}{escaped}"
