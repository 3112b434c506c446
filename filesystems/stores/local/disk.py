"""Has the local disk's backend, and its readers and writers."""

from __future__ import annotations

import contextlib
import errno
import itertools
import mmap
import os
import stat
import threading
from collections.abc import Iterable, Sequence
from typing import Any

from ...core import lifecycle
from ...core.backend import (
    Backend,
    Buffer,
    FileStat,
    Guarantees,
    Listing,
    Lock,
    PiecewiseWriter,
    Reader,
    Stamp,
    WriteMode,
    Writer,
    as_bytes,
)
from ...core.conditions import DiskVersion
from ...core.logs import logger
from ...core.paths import staged_for, staging_name
from ...errors import FailedPreconditionError
from . import mounts, permissions, platforms
from .file_lock import FileLock
from .platforms import UNSUPPORTED, system

_log = logger(__name__)
_NO_HARD_LINKS = (*UNSUPPORTED, errno.EPERM, errno.EMLINK, errno.EXDEV, errno.EINVAL)
_NO_MAPPING = (*UNSUPPORTED, errno.ENODEV, errno.EINVAL, errno.EACCES, errno.EPERM)
_NO_DIRECTORY_RENAME = (*UNSUPPORTED, errno.EMFILE)  # the last is gcsfuse's way to say so
_TRY_RENAME_FROM = 1 << 26
_PREALLOCATE_FROM = 1 << 20
_WRITE_BACK_STEP = 1 << 22
_MOST_READ_THREADS = 16
_FEW_ENTRIES = 128


def _file_stat(found: os.stat_result) -> FileStat:
    # tuple.__new__ skips the Python-level constructor, which costs a quarter of the system call.
    length, mtime_nsec = found.st_size, found.st_mtime_ns
    version = tuple.__new__(DiskVersion, (found.st_ino, mtime_nsec, length))
    return tuple.__new__(FileStat, (length, mtime_nsec, stat.S_ISDIR(found.st_mode), version))


class _FileReader(Reader):
    """Reads with only the methods that every Python file has. Each subclass adds a faster system call."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self._seeking = threading.Lock()
        self.stat = _file_stat(os.fstat(file.fileno()))
        self.concurrency = min(lifecycle.available_cores(), _MOST_READ_THREADS)

    def read_into(self, offset: int, buffer: memoryview) -> int:
        with self._seeking:
            self._file.seek(offset)
            return self._file.readinto(buffer) or 0

    def close(self) -> None:
        self._file.close()


class _MappingReader(_FileReader):
    def map(self, copy_on_write: bool) -> memoryview | None:
        access = mmap.ACCESS_COPY if copy_on_write else mmap.ACCESS_READ
        try:
            return memoryview(mmap.mmap(self._file.fileno(), 0, access=access)) if self.stat.length else None
        except OSError as error:
            if error.errno not in _NO_MAPPING:
                raise
            _log.info("reading %s, since this mount cannot map it: %s", self._file.name, error.strerror)
            return None


class _PositionalReader(_MappingReader):
    def read_into(self, offset: int, buffer: memoryview) -> int:
        return system().read_at(self._file.fileno(), buffer, offset, self.stat.length)


class _VectoredReader(_PositionalReader):
    def read_scattered(self, offset: int, buffers: Sequence[Buffer], size: int) -> int:
        if 1 < len(buffers) <= platforms.MAX_BUFFERS and os.preadv(self._file.fileno(), buffers, offset) == size:
            return size
        return super().read_scattered(offset, buffers, size)


class _FileWriter(PiecewiseWriter):
    """Writes with only the methods that every Python file has."""

    survives_fork = True

    def __init__(self, file: Any, path: str, mode: WriteMode) -> None:
        self._file = file
        self._path = path
        if mode in (WriteMode.APPEND, WriteMode.UPDATE):
            self.start = os.fstat(file.fileno()).st_size

    def write_some(self, data: memoryview) -> int:
        return int(self._file.write(data))

    def count_taken(self) -> int:
        return int(self._file.tell()) if self._file.seekable() else 0

    def expect(self, size: int, will_sync: bool) -> None:
        if size >= _TRY_RENAME_FROM:
            mounts.require_rename(self._path)

    def can_rewrite(self, size: int) -> bool:
        return mounts.takes_rewrites(self._path)

    def write_at(self, offset: int, data: memoryview) -> None:
        self._file.seek(offset)
        self.write(data)
        self._file.seek(0, os.SEEK_END)

    def truncate(self, size: int) -> None:
        self._file.truncate(size)

    def flush(self) -> None:
        self._file.flush()

    def sync(self) -> None:
        try:
            system().sync(self._file.fileno())
        except OSError as error:
            if error.errno not in UNSUPPORTED:
                raise
            _log.info("%s is not synced, since this mount has no fsync", self._path)

    def close(self) -> None:
        self._file.close()


class _VectoredWriter(_FileWriter):
    """Adds `writev`, and for a large file preallocation and early write-back."""

    _write_back_from: int | None = None

    def expect(self, size: int, will_sync: bool) -> None:
        super().expect(size, will_sync)
        if size >= _PREALLOCATE_FROM:
            platforms.preallocate(self._file.fileno(), size)
            self._write_back_from = 0 if will_sync else None

    def write_some(self, data: memoryview) -> int:
        count = super().write_some(data)
        self._start_write_back()
        return count

    def write_gathered(self, buffers: Sequence[Buffer], size: int) -> None:
        fits_one_call = len(buffers) <= platforms.MAX_BUFFERS and size < 1 << 30
        done = os.writev(self._file.fileno(), buffers) if fits_one_call else 0
        self._start_write_back()
        if done < size:
            for view in map(as_bytes, buffers):
                self.write(view[done:])
                done = max(0, done - len(view))

    def _start_write_back(self) -> None:
        start = self._write_back_from
        # Whole steps only: a huge page that is sent while half full is sent twice.
        if start is not None and (size := (self._file.tell() - start) // _WRITE_BACK_STEP * _WRITE_BACK_STEP):
            platforms.start_write_back(self._file.fileno(), start, size)
            self._write_back_from = start + size


def _writer_of(file: Any, path: str, mode: WriteMode) -> Writer:
    is_vectored = platforms.has_descriptor(file) and platforms.has_vectored_calls()
    return _VectoredWriter(file, path, mode) if is_vectored else _FileWriter(file, path, mode)


def _listing_of(entries: Iterable[os.DirEntry[str]]) -> Listing:
    files: list[str] = []
    directories: list[str] = []
    links: list[str] = []
    is_link = system().is_link
    for entry in entries:
        try:
            is_directory = entry.is_dir()
        except OSError:  # a link that leads nowhere we may look
            is_directory = False
        if not is_directory:
            files.append(entry.name)
            continue
        directories.append(entry.name)
        if is_link(entry):
            links.append(entry.name)
    return Listing(files, directories, links)


class LocalBackend(Backend):
    """The local disk. Its one instance is `LOCAL`."""

    guarantees = Guarantees(
        real_directories=True,
        atomic_rename=True,
        append=True,
        exclusive_create=True,
        update_in_place=True,
        precise_errors=True,
        remote=False,
    )
    _syntax = platforms.SYNTAX

    def __reduce__(self) -> str:
        return "LOCAL"

    def stat(self, path: str) -> FileStat:
        return _file_stat(system().stat(path))

    def list_dir(self, path: str, prefix: str = "") -> Listing:
        with system().scan(path) as entries:
            return _listing_of(entries)

    def list_few(self, path: str, prefix: str = "") -> Listing | None:
        with system().scan(path) as entries:
            first = list(itertools.islice(entries, _FEW_ENTRIES + 1))
            return _listing_of(first) if len(first) <= _FEW_ENTRIES else None

    def open_reader(self, path: str) -> Reader:
        file = system().open(path, "rb")
        if not platforms.has_descriptor(file):
            return _FileReader(file)
        if platforms.has_vectored_calls():
            return _VectoredReader(file)
        return _PositionalReader(file) if system().can_read_at() else _MappingReader(file)

    def open_writer(self, path: str, mode: WriteMode) -> Writer:
        return _writer_of(system().open(path, mode.value + "b"), path, mode)

    def delete_file(self, path: str) -> None:
        try:
            system().unlink(path)
        except PermissionError as error:  # which is how macOS and Windows refuse a directory
            if os.path.isdir(path) and not self.is_link(path):
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR)) from error
            raise

    def make_dir(self, path: str) -> None:
        system().make_dir(path)

    def remove_dir(self, path: str) -> None:
        system().remove_dir(path)

    def rename(self, source: str, target: str, overwrite: bool) -> bool:
        if not overwrite and not system().renames_exclusively:
            if self._rename_by_link(source, target):
                return True
            if os.path.lexists(target):
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))
        try:
            mounts.rename(source, target, overwrite)
        except OSError as error:
            if error.errno == errno.EXDEV or (error.errno in _NO_DIRECTORY_RENAME and os.path.isdir(source)):
                return False
            raise
        return True

    def _rename_by_link(self, source: str, target: str) -> bool:
        """Moves a file by a hard link, which refuses an existing target atomically. False if that cannot be used."""
        if os.path.isdir(source) or self.is_link(source):
            return False
        moved, before = self.stat(source), os.stat(source)
        if not self.link(source, target):
            return False
        try:
            self._unlink_moved(source, target, before)
        except OSError:
            with contextlib.suppress(OSError):
                if self.stat(target) == moved:  # after a stall, the name may be another writer's
                    os.unlink(target)
            raise
        return True

    def _unlink_moved(self, source: str, target: str, before: os.stat_result) -> None:
        """Removes the old name of a file that was moved by a link.

        A writer may have replaced the source since it was linked, and only a rename shows which file it takes.
        """
        directory, name = os.path.split(source)
        if staged_for(name):  # nobody else writes that
            return os.unlink(source)
        aside = os.path.join(directory, staging_name(name))
        os.rename(source, aside)
        with contextlib.suppress(FileExistsError, FileNotFoundError):  # a still newer one; a target that has moved on
            # Some FUSE mounts give each link a number of its own, so the target alone cannot tell.
            if not (os.path.samestat(os.stat(aside), before) or os.path.samefile(aside, target)):
                os.link(aside, source)
        os.unlink(aside)

    def link(self, source: str, target: str) -> bool:
        try:
            system().link(source, target)
        except OSError as error:
            if error.errno in _NO_HARD_LINKS:
                _log.info("no hard link can be made at %s, so using a check or a copy: %s", target, error.strerror)
                return False
            raise
        return True

    def stamp(self, path: str, found: FileStat) -> Stamp:
        """Includes the file's ctime, which no program can set, as it can the time of the last write."""
        now = system().stat(path)
        if not stat.S_ISREG(now.st_mode):
            raise FailedPreconditionError("it is a device, a pipe or a socket")
        text = f"{now.st_size} {now.st_mtime_ns} {now.st_ctime_ns} {now.st_ino}"
        tick = 0.02 if now.st_ctime_ns % 10**9 else 2  # a time in whole seconds suggests that the clock is coarse
        return Stamp.by_clock(text, max(now.st_ctime_ns, now.st_mtime_ns), tick)

    def openness(self, path: str) -> int:
        return (os.stat(path).st_mode & 0o077).bit_count() if os.path.exists(path) else 0o077

    def copy_permissions(self, source: str, target: str) -> None:
        if system().has_modes:
            permissions.Permissions(source, ()).apply(target)

    def is_more_open(self, path: str, limit: str) -> bool:
        return system().has_modes and permissions.is_more_open(path, limit)

    def limit_permissions(self, path: str, limits: Sequence[str]) -> None:
        if system().has_modes:
            permissions.limit(path, limits)

    def open_limited(self, path: str, like: str | None, limits: Sequence[str]) -> Writer:
        wanted = permissions.Permissions(like, limits) if system().has_modes else None
        if not wanted:
            return self.open_writer(path, WriteMode.CREATE)
        descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, wanted.first_mode(path))
        try:
            wanted.apply(path)
        except BaseException:
            os.close(descriptor)
            with contextlib.suppress(OSError):
                os.unlink(path)
            raise
        return _writer_of(open(descriptor, "wb", buffering=0), path, WriteMode.CREATE)

    def make_limited_dir(self, path: str, like: str | None, limits: Sequence[str]) -> None:
        wanted = permissions.Permissions(like, limits) if system().has_modes else None
        if not wanted:
            return self.make_dir(path)
        os.mkdir(path, wanted.first_mode(path, is_directory=True) | stat.S_IRWXU)
        wanted.apply(path)

    def sync_dir(self, path: str) -> None:
        system().sync_directory(path)

    def is_link(self, path: str) -> bool:
        return system().is_link(path)

    def real_path(self, path: str) -> str:
        return system().real_path(path)

    def follow_links(self, path: str) -> str:
        try:
            kind = stat.S_IFMT(os.stat(path).st_mode)
        except OSError:
            kind = stat.S_IFREG
        if kind not in (stat.S_IFREG, stat.S_IFDIR):
            raise FailedPreconditionError("target path is a device or a pipe, which cannot be replaced")
        return system().real_path(path) if os.path.islink(path) else path

    def native_lock(self, path: str) -> Lock | None:
        return FileLock(path) if system().has_locks else None


LOCAL = LocalBackend()
