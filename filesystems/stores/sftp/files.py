"""Reads and writes open files on an SFTP server, and opens them again after a dropped connection or a fork."""

from __future__ import annotations

import asyncio
import contextlib
import os
import stat
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import asyncssh

from ... import errors
from ...core.backend import FileStat, PiecewiseWriter, WriteMode, Writer
from ...core.logs import logger
from ...errors import AbortedError, OpError, UnavailableError, UnimplementedError
from ..shared.ranges import RemoteReader, replaced_while_read
from .recovery import History, Progress, Unconfirmed
from .session import Session

_log = logger(__name__)
T = TypeVar("T")

_WRITE_BYTES = 4 << 20
_OLDER_BLOCK_BYTES = 16 << 10  # of each request, in an asyncssh that does not yet ask the server for its limit

_forks = 0  # that this process has made


def _count_fork() -> None:
    global _forks
    _forks += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_count_fork)


def stat_of(attributes: Any) -> FileStat:
    """Converts asyncssh's attributes. SFTP has no versions, and its times are in whole seconds."""
    return FileStat(attributes.size or 0, (attributes.mtime or 0) * 10**9, stat.S_ISDIR(attributes.permissions or 0))


class SftpReader(RemoteReader):
    """Reads a file. After a reconnection or a fork it opens it again, if it has the same size, time and bytes read."""

    request_bytes = 4 << 20
    concurrency = 2

    def __init__(self, server: Session, path: str) -> None:
        self._server = server
        self._path = path
        self._pid = os.getpid()
        self._session: Any = None  # in which `_file` is open
        self.stat = server.run(f"open {path}", self._open)
        self._history = History(self.stat.mtime_nsec)
        if self.stat.is_directory:
            self.close()
            raise errors.IsDirectoryError("path is a directory")

    async def _open(self, sftp: Any) -> FileStat:
        self._file, self._session = await sftp.open(self._path, "rb"), sftp
        return stat_of(await self._file.stat())

    async def _open_again(self, sftp: Any) -> None:
        """Opens the file on a new connection.

        Other reads go on meanwhile, and must not see the handle until it is checked.
        """
        file = await sftp.open(self._path, "rb")
        is_same = stat_of(await file.stat()) == self.stat and await self._history.is_of(file)
        if is_same and sftp is not self._session:
            self._file, self._session = file, sftp
            return
        await file.close()
        if not is_same:
            raise replaced_while_read()

    def fetch(self, offset: int, buffer: memoryview) -> None:
        async def read(sftp: Any) -> None:
            if sftp is not self._session:
                await self._open_again(sftp)
            file, count = self._file, 0
            while count < len(buffer):
                if not (data := await file.read(len(buffer) - count, offset + count)):
                    raise replaced_while_read()
                buffer[count : count + len(data)] = data
                count += len(data)
            self._history.note(offset, buffer)

        self._server.run(f"read {self._path}", read, size=len(buffer))

    def close(self) -> None:
        async def close(sftp: Any) -> None:
            if sftp is self._session:
                await self._file.close()

        if self._pid == os.getpid():
            with contextlib.suppress(OpError):  # not awaited, since a finalizer on the store's own thread may call this
                self._server.start(f"close {self._path}", close)


class SftpWriter(Writer):
    """Writes a file strictly front to back, which is all that some servers take.

    A handle dies with its connection. A log then opens its file again, and goes on after the bytes that have arrived.
    It has `keeps_content`, which tells whether the server can open a file without emptying it. Any other file fails.

    A forked child appends to a log through a handle of its own. So after a fork, the parent must append too.
    """

    def __init__(
        self, server: Session, path: str, mode: WriteMode, keeps_content: Callable[[], bool] | None = None
    ) -> None:
        self._server, self._path = server, path
        self._keeps_content = keeps_content
        self._may_reopen = mode is WriteMode.APPEND and keeps_content is not None  # a server that appends does
        self._progress = Progress(is_appending=mode is WriteMode.APPEND, follows_name=mode is WriteMode.APPEND)
        self._forks_seen = _forks
        self._needs_appending_handle = False
        self._permissions: int | None = None  # as last seen by an append
        self._session: Any = None  # in which `_file` is open
        self._taken = 0

        async def open_file(sftp: Any) -> None:
            self._file, self._session = await sftp.open(path, mode.value + "b"), sftp
            if mode is WriteMode.APPEND:
                self.start = self._progress.end = await self._length()

        server.run(f"open {path}", open_file, retry=self._may_reopen)

    async def _length(self) -> int:
        found = await self._file.stat()
        self._permissions = found.permissions and found.permissions & 0o777
        return int(found.size)

    def _notice_forks(self) -> None:
        """Switches a log to appending if this process has forked, since the child may now write to it too."""
        if (forks := _forks) == self._forks_seen or self._progress.is_appending or self._keeps_content is None:
            return
        with contextlib.suppress(errors.NotFoundError):  # its directory has moved, where no child can follow
            self._progress.is_appending = self._needs_appending_handle = self._keeps_content()
        self._forks_seen = forks

    async def _change_to_appending_handle(self, sftp: Any) -> None:
        """Opens the file again for appending.

        Only the server can keep two writers apart. If the name is no longer our file's, the old handle stays.
        """
        with contextlib.suppress(asyncssh.SFTPNoSuchFile, asyncssh.SFTPPermissionDenied):
            least = await self._length()
            async with await sftp.open(self._path, "rb") as named:
                length = (await named.stat()).size
                is_ours = least <= length <= await self._length() and await self._progress.is_in(named, length)
            if is_ours:
                old, self._file = self._file, await self._open_again(sftp)
                await old.close()

    def _do(self, what: str, request: Callable[[Any], Awaitable[T]], size: int = 0) -> T:
        """Runs a request, with retries only if the file can be opened again after a dropped connection."""
        self._notice_forks()
        if not self._may_reopen:  # finding that out takes requests, so it waits for the first drop
            try:
                return self._server.run(f"{what} {self._path}", request, size=size, retry=False)
            except UnavailableError as error:
                if self._keeps_content is None:
                    raise
                if not self._keeps_content():
                    cause = "the connection dropped, and this server empties a file that is opened again"
                    raise AbortedError(f"{cause}: write it anew") from error
                self._may_reopen = True
        return self._server.run(f"{what} {self._path}", request, size=size)

    async def _catch_up(self, sftp: Any) -> None:
        """Finds out on a new connection what has arrived. Fails if the file may not be opened again."""
        if not self._may_reopen:
            raise UnavailableError("the connection dropped while the file was open")
        await self._progress.catch_up(sftp, self._path)

    async def _open_again(self, sftp: Any) -> Any:
        flags = asyncssh.FXF_WRITE | (asyncssh.FXF_APPEND if self._progress.is_appending else 0)
        try:
            return await sftp.open(self._path, flags, encoding=None)
        except asyncssh.SFTPNoSuchFile:
            if not self._progress.follows_name:
                raise
        as_private = asyncssh.SFTPAttrs(permissions=self._permissions)
        return await sftp.open(self._path, flags | asyncssh.FXF_CREAT, as_private, encoding=None)

    async def _handle_in(self, sftp: Any) -> Any:
        """Gives the file's handle in this session, opening the file again if need be."""
        if sftp is not self._session:
            await self._catch_up(sftp)
            self._file, self._session = await self._open_again(sftp), sftp
            _log.info("opened %s again, on a new connection", self._path)
        elif self._needs_appending_handle:
            await self._change_to_appending_handle(sftp)
        self._needs_appending_handle = False
        return self._file

    def write(self, data: memoryview) -> None:
        while data:
            data = data[self.write_some(data) :]

    def write_some(self, data: memoryview) -> int:
        piece, progress = bytes(data[:_WRITE_BYTES]), self._progress
        has_caller_left = False

        def require_caller() -> None:
            """Ctrl-C can strike before the request can be cancelled. It must then end as a cancelled one does."""
            if has_caller_left:
                raise asyncio.CancelledError

        async def write(sftp: Any) -> int:
            require_caller()
            file = await self._handle_in(sftp)
            if progress.is_appending:
                # An append goes to the end wherever it is aimed, so what a failed one left must not be sent again.
                # The server answers this only after the handle's earlier requests.
                length = await self._length()
                require_caller()
                if progress.unconfirmed and length != progress.end:
                    await progress.catch_up(sftp, self._path)
                else:
                    progress.end, progress.unconfirmed = length, None
            if count := progress.claim(piece):
                self._taken += count
                return count
            block_bytes = getattr(file, "write_len", _OLDER_BLOCK_BYTES)
            progress.unconfirmed = sent = Unconfirmed(piece, block_bytes)
            try:
                await file.write(piece, progress.end)
            except asyncssh.SFTPError as error:
                sent.was_refused = not isinstance(error, asyncssh.SFTPConnectionLost | asyncssh.SFTPNoConnection)
                raise
            require_caller()
            progress.confirm(piece)
            self._taken += len(piece)
            return len(piece)

        try:
            return self._do("write", write, len(piece))
        finally:
            has_caller_left = True

    def count_taken(self) -> int:
        return self._taken

    def sync(self) -> None:
        async def sync(sftp: Any) -> None:
            await (await self._handle_in(sftp)).fsync()

        try:
            self._do("fsync", sync)
        except UnimplementedError:
            _log.info("%s is not synced, since the server has no fsync", self._path)

    def close(self) -> None:
        async def close(sftp: Any) -> None:
            if sftp is self._session:
                await self._file.close()
            else:
                await self._catch_up(sftp)

        self._do("close", close)


class FlushingWriter(PiecewiseWriter):
    """Makes a flush work on a server that shows a file only when it is closed: it closes, and adds the rest later.

    `ask_server` gives what opens the file for that, or None for any other server.
    """

    def __init__(self, stream: SftpWriter, ask_server: Callable[[], Callable[[], Writer] | None]) -> None:
        self._writer: Writer | None = stream
        self._ask_server = ask_server
        self._reopen: Callable[[], Writer] | None = None

    def write_some(self, data: memoryview) -> int:
        if self._writer is None:
            assert self._reopen
            self._writer = self._reopen()
        return self._writer.write_some(data)

    def count_taken(self) -> int:
        return self._writer.count_taken() if self._writer else 0

    def flush(self) -> None:
        if self._writer is None:
            return
        if self._reopen is None and (reopen := self._ask_server()):
            self._writer.close()
            self._writer, self._reopen = None, reopen
        else:
            self._writer.flush()

    def sync(self) -> None:
        if self._writer:
            self._writer.sync()
        self.flush()

    def close(self) -> None:
        if self._writer:
            self._writer.close()

    def abort(self) -> None:
        if self._writer:
            self._writer.abort()
