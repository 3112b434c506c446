"""Has the SFTP backend, which works around the parts of the protocol that a server lacks."""

from __future__ import annotations

import contextlib
import stat
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import asyncssh

from ... import errors
from ...core.backend import Backend, FileStat, Guarantees, Listing, Reader, Stamp, WriteMode, Writer, write_and_close
from ...core.logs import logger
from ...core.modes import Access, Group
from ...core.paths import hidden_name, new_token, staged_for, staging_name
from ...errors import AlreadyExistsError, UnimplementedError, UnknownError
from ..shared.whole_file import WholeFileWriter
from .files import FlushingWriter, SftpReader, SftpWriter, stat_of
from .session import Session

_log = logger(__name__)
_REFUSALS = (UnknownError, UnimplementedError, AlreadyExistsError, errors.PermissionDeniedError)


class _Modes(NamedTuple):
    """Which ways of opening a file the server obeys. rclone's, for one, empties the file in all of them."""

    exclusive: bool = True
    append: bool = True


def _beside(path: str, name: str) -> str:
    return f"{path.rpartition('/')[0]}/{name}"


async def _access(sftp: Any, path: str) -> Access:
    """Gives a path's mode and group. A server that tells no mode counts as hiding nothing, and none tells of an ACL."""
    found = await sftp.stat(path)
    return Access(0o777 if found.permissions is None else found.permissions, Group(found.gid or 0))


async def _mode_within(sftp: Any, path: str, limits: Sequence[str]) -> int | None:
    """The mode that would close `path` to whoever may not read one of `limits`, unless it has that already."""
    found, present = await _access(sftp, path), []
    for limit in limits:
        with contextlib.suppress(asyncssh.SFTPNoSuchFile):
            present.append(await _access(sftp, limit))
    narrowed = found.within(present)
    return None if narrowed == found.mode else stat.S_IMODE(narrowed)


def _staging_path(path: str) -> str:
    return _beside(path, staging_name(path.rpartition("/")[2]))


class SftpBackend(Backend):
    """One SFTP server. It starts with full guarantees, and withdraws each that the server turns out to lack."""

    guarantees = Guarantees(real_directories=True, atomic_rename=True, append=True, exclusive_create=True)

    def __init__(self, protocol: str, authority: str, options: dict[str, Any]) -> None:
        self._session = Session(authority, options)
        self.call = self._session.call
        self._modes: _Modes | None = None

    def stat(self, path: str) -> FileStat:
        try:
            return stat_of(self.call("stat", path))
        except UnknownError as error:  # which is how some servers report a file where a directory should be
            parent = path.rpartition("/")[0]
            if parent and not self.stat(parent).is_directory:
                raise errors.NotFoundError("no such file or directory") from error
            raise

    def stamp(self, path: str, found: FileStat) -> Stamp | None:
        return Stamp.by_clock(f"{found.length} {found.mtime_nsec}", found.mtime_nsec, 1) if found.mtime_nsec else None

    def is_link(self, path: str) -> bool:
        try:
            return stat.S_ISLNK(self.call("lstat", path).permissions or 0)
        except (errors.NotFoundError, UnknownError):
            return False

    def real_path(self, path: str) -> str:
        try:
            return str(self.call("realpath", path))
        except (errors.NotFoundError, UnknownError):
            return path

    def list_dir(self, path: str, prefix: str = "") -> Listing:
        try:
            entries = self.call("readdir", path)
        except UnknownError as error:
            if not self.is_directory(path):
                raise errors.NotFoundError("no such directory") from error
            raise
        named = {entry.filename: entry.attrs for entry in entries if entry.filename not in (".", "..")}
        links = [name for name, attributes in named.items() if stat.S_ISLNK(attributes.permissions or 0)]
        found: dict[str, FileStat | None] = {name: stat_of(attributes) for name, attributes in named.items()}
        for name in links:  # the server has listed a link's own size and time, which say nothing of its file
            found[name] = self._behind_link(f"{path.rstrip('/')}/{name}")
        directories = {name: None for name, each in found.items() if each and each.is_directory}
        files = [name for name in found if name not in directories]
        # The protocol lets a listing leave out a size, which must not pass for an empty file's.
        stats = {name: each for name in files if (each := found[name]) and named[name].size is not None}
        return Listing(files, list(directories), [name for name in links if name in directories], stats)

    def _behind_link(self, path: str) -> FileStat | None:
        """Gives the stat of what a link leads to, or None if it leads nowhere."""
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return self.stat(path)
        return None

    def open_reader(self, path: str) -> Reader:
        return SftpReader(self._session, path)

    def _try_modes(self, scratch: str) -> _Modes:
        """Finds out on a scratch file whether the server obeys appending and exclusive creation."""

        def add_a_byte(mode: WriteMode) -> bool:
            with contextlib.suppress(*_REFUSALS):
                write_and_close(SftpWriter(self._session, scratch, mode), b"x")
                return True
            return False

        if not add_a_byte(WriteMode.CREATE):
            return _Modes()
        try:
            appends = add_a_byte(WriteMode.APPEND) and self.stat(scratch).length == 2
            self._modes = modes = _Modes(exclusive=not add_a_byte(WriteMode.EXCLUSIVE), append=appends)
        finally:
            with contextlib.suppress(*_REFUSALS):
                self.delete_file(scratch)
        if not modes.exclusive:
            _log.info("the server cannot create a file only if it is new: one writer for each path only")
            self.guarantees = self.guarantees._replace(exclusive_create=False)
        if not modes.append:
            _log.info("the server cannot append, so each flush of an append sends the whole file")
        return modes

    def _require_absent(self, path: str) -> None:
        with contextlib.suppress(errors.NotFoundError):
            self.stat(path)
            raise AlreadyExistsError("the file exists")

    def _modes_beside(self, path: str) -> _Modes:
        return self._modes or self._try_modes(_staging_path(path))

    def _rewriter(self, path: str) -> Callable[[], Writer] | None:
        """Gives a function that opens the file to append by sending it whole, or None if the server can append."""
        if self._modes_beside(path).append:
            return None
        return lambda: WholeFileWriter(self, path, WriteMode.APPEND, self._publish)

    def open_writer(self, path: str, mode: WriteMode) -> Writer:
        if mode is WriteMode.APPEND and (open_rewriter := self._rewriter(path)):
            return open_rewriter()
        if mode is WriteMode.EXCLUSIVE and not self._modes_beside(path).exclusive:
            self._require_absent(path)
        is_log = not staged_for(path.rpartition("/")[2])  # any file that is written under its own name
        try:
            stream = SftpWriter(
                self._session, path, mode, (lambda: self._modes_beside(path).append) if is_log else None
            )
        except UnknownError as error:
            if mode is WriteMode.EXCLUSIVE and self.is_directory(path.rpartition("/")[0] or "/"):
                raise AlreadyExistsError("the file exists") from error
            raise
        return FlushingWriter(stream, lambda: self._rewriter(path)) if is_log and mode is WriteMode.CREATE else stream

    def _publish(self, path: str, content: Any, overwrite: bool) -> None:
        staging = _staging_path(path)
        try:
            with contextlib.closing(SftpWriter(self._session, staging, WriteMode.CREATE)) as writer:
                self.copy_permissions(path, staging)
                content.seek(0)
                while chunk := content.read(1 << 22):
                    writer.write(memoryview(chunk))
                writer.sync()
            self.rename(staging, path, overwrite)
        except BaseException:
            with contextlib.suppress(OSError):
                self.delete_file(staging)
            raise

    def delete_file(self, path: str) -> None:
        self.call("remove", path, retry=False)

    def make_dir(self, path: str) -> None:
        self.call("mkdir", path, retry=False)

    def remove_dir(self, path: str) -> None:
        self.call("rmdir", path, retry=False)

    def rename(self, source: str, target: str, overwrite: bool) -> bool:
        if overwrite:
            with contextlib.suppress(UnimplementedError):
                self.call("posix_rename", source, target, retry=False)
                return True
        else:  # the protocol's rename refuses a target that exists, but not every server's does
            self._require_absent(target)
        try:
            self.call("rename", source, target, retry=False)
        except (UnknownError, AlreadyExistsError) as error:
            try:
                self.stat(target)
            except errors.NotFoundError:
                raise error from None
            if not overwrite:
                raise AlreadyExistsError("target path exists") from error
            self._replace_in_two_steps(source, target)
        return True

    def _replace_in_two_steps(self, source: str, target: str) -> None:
        """Renames the target aside, and then the source into its place.

        A crash between them leaves the old file under a hidden name, which nothing clears up.
        """
        _log.info("replacing %s in two steps, since the server has no posix-rename", target)
        self.guarantees = self.guarantees._replace(atomic_rename=False)
        aside = _beside(target, hidden_name(target.rpartition("/")[2], f".old-{new_token()}"))
        self.call("rename", target, aside, retry=False)
        try:
            self.call("rename", source, target, retry=False)
        except BaseException:
            with contextlib.suppress(OSError):
                self.call("rename", aside, target, retry=False)
            raise
        with contextlib.suppress(OSError):
            if self.is_directory(aside):
                self.remove_dir(aside)
            else:
                self.delete_file(aside)

    def link(self, source: str, target: str) -> bool:
        try:
            self.call("link", source, target, retry=False)
        except (UnimplementedError, UnknownError, errors.PermissionDeniedError):
            _log.info("no hard link can be made at %s, so using a copy", target)
            return False
        return True

    def copy_permissions(self, source: str, target: str) -> None:
        async def copy(sftp: Any) -> None:
            like = await sftp.stat(source)
            if like.permissions is None:
                return
            mode = like.permissions & 0o777
            if stat.S_ISDIR(like.permissions):  # it hands on its group if its parent or its source does
                new = await sftp.stat(target)
                mode |= like.permissions & stat.S_ISVTX | (new.permissions or 0) & stat.S_ISGID
                if new.gid == like.gid:
                    mode |= like.permissions & stat.S_ISGID
            await sftp.chmod(target, mode)

        with contextlib.suppress(errors.NotFoundError, UnimplementedError, UnknownError, PermissionError):
            self._session.run(f"chmod {target}", copy)

    def is_more_open(self, path: str, limit: str) -> bool:
        return self._session.run(f"stat {path}", lambda sftp: _mode_within(sftp, path, [limit])) is not None

    def limit_permissions(self, path: str, limits: Sequence[str]) -> None:
        async def narrow(sftp: Any) -> None:
            if (mode := await _mode_within(sftp, path, limits)) is not None:
                await sftp.chmod(path, mode)

        with contextlib.suppress(errors.NotFoundError, UnimplementedError, UnknownError, PermissionError):
            if limits:
                self._session.run(f"chmod {path}", narrow)

    def sync_dir(self, path: str) -> None:
        async def sync(sftp: Any) -> None:
            try:
                directory = await sftp.open(path, "rb")
            except asyncssh.SFTPFailure:  # OpenSSH opens a directory; the protocol does not promise it
                return
            async with directory:
                await directory.fsync()

        with contextlib.suppress(UnimplementedError):
            self._session.run(f"fsync {path}", sync)
