"""Defines the interface between tensorenv and a store.

A backend supplies a few primitives and declares what it guarantees. It may be naive: unless it declares
`precise_errors`, the layer above checks for directories and parents, and works out the status code. It may raise an
OpError or any builtin OSError. Its methods are called from many threads at once.

Paths are literal and tidy. A registered backend gets `/bucket/name` for `scheme://bucket/name`, and `/` is its root.
"""

from __future__ import annotations

import contextlib
import enum
import time
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from ..errors import AbortedError, FailedPreconditionError, UnimplementedError
from .paths import SLASHES

# Anything C-contiguous that has the buffer protocol, which Python 3.11 has no type for.
Buffer: TypeAlias = Any
SignedMethod: TypeAlias = Literal["GET", "HEAD", "PUT", "DELETE"]


class Guarantees(NamedTuple):
    """What a store can promise. A call that needs more gives UNIMPLEMENTED before it touches anything."""

    writable: bool = True
    real_directories: bool = False  # a file needs its parent to exist, and `rename` moves directories
    atomic_rename: bool = False  # `rename` replaces its target in one step
    atomic_upload: bool = False  # nothing shows before a writer's flush or close, and `abort` keeps the old file
    append: bool = False  # WriteMode.APPEND works
    exclusive_create: bool = False  # of two racing WriteMode.EXCLUSIVE writers, exactly one succeeds
    update_in_place: bool = False  # WriteMode.UPDATE works, and every writer has `write_at`
    precise_errors: bool = False  # the primitives fail as POSIX calls do, so the layer above checks nothing
    remote: bool = True  # each call is a request: it pays to overlap them, and one that timed out may yet land
    conditional_replace: bool = False  # the store itself refuses a `swap` of a version that has gone


class FileStat(NamedTuple):
    """The size in bytes, the time of the last change and the version of a file or a directory."""

    length: int
    mtime_nsec: int
    is_directory: bool
    version: Hashable = None  # changes when the file is replaced; None where the store has no such token


DIRECTORY = FileStat(0, 0, True)


class Stamp(NamedTuple):
    """Text that differs whenever a file's bytes do, in any process."""

    text: str
    tick: float = 0  # a change within that many seconds of the last may leave it as it is

    @classmethod
    def by_clock(cls, text: str, changed_nsec: int, tick: float) -> Stamp:
        """Makes a stamp that rests on a file's time. No clock is wrong by a day, so an older file's tick is over."""
        return cls(text, tick if time.time() - changed_nsec / 1e9 < 86400 else 0)


class Listing(NamedTuple):
    """One directory's entries, as bare names in any order."""

    files: Sequence[str]
    directories: Sequence[str]
    links: Sequence[str] = ()  # those of `directories` that are symbolic links
    stats: Mapping[str, FileStat] | None = None  # for files, where the listing brings them for free
    has_unnamed: bool = False  # there is more, which only `Backend.unnamed_files` can give


UNNAMED = ("", ".", "..")  # the segments that no tidy path has


def listing_of_keys(stats: dict[str, FileStat], directories: dict[str, None]) -> Listing:
    """Makes the listing of one level of a store of flat keys. It changes both of its arguments.

    An object without bytes is left out if it only marks a directory.
    """
    for name in ["", *directories]:
        if name in stats and not stats[name].length:
            del stats[name]
    has_unnamed = any(name in stats or name in directories for name in UNNAMED)
    for name in UNNAMED:
        stats.pop(name, None)
        directories.pop(name, None)
    return Listing(list(stats), list(directories), (), stats, has_unnamed)


class Headers(NamedTuple):
    """What an object store keeps beside an object's bytes."""

    content: Mapping[str, str] = {}  # by those of CONTENT_HEADERS that it has
    metadata: Mapping[str, str] = {}
    tags: Mapping[str, str] = {}

    def require_unencoded(self) -> None:
        """Refuses an object with an encoding such as gzip, before plain bytes are added to the stored ones."""
        encoding = self.content.get("Content-Encoding", "").lower()
        if encoding not in ("", "identity", "aws-chunked"):  # some of S3's imitators store how a request was framed
            raise FailedPreconditionError(f"its Content-Encoding is {encoding}, so adding to it would corrupt it")


CONTENT_HEADERS = ("Cache-Control", "Content-Disposition", "Content-Encoding", "Content-Language", "Content-Type")


class WriteMode(enum.Enum):
    """How a file is opened for writing. The values are the matching modes of `open`."""

    CREATE = "w"
    EXCLUSIVE = "x"  # ALREADY_EXISTS, on opening or on closing, if the file exists
    APPEND = "a"
    UPDATE = "r+"


def as_bytes(buffer: Buffer) -> memoryview:
    """A flat view of a buffer's bytes."""
    try:
        view = memoryview(buffer)
    except ValueError:  # NumPy has no buffer format for dates or ml_dtypes' types
        view = memoryview(buffer.reshape(-1).view("u1"))
    return view.cast("B") if view.nbytes else memoryview(bytearray())


class Reader(ABC):
    """Reads one version of a file at any offset, from any number of threads."""

    stat: FileStat
    request_bytes = 1 << 20  # how much to ask for at once
    concurrency = 1  # how many requests at once still pay
    skip_bytes = 1 << 12  # reading through a gap of this size is cheaper than another request

    @abstractmethod
    def read_into(self, offset: int, buffer: memoryview) -> int:
        """Reads at most `len(buffer)` bytes and returns their count, which is 0 only at the end of the file."""

    def read_scattered(self, offset: int, buffers: Sequence[Buffer], size: int) -> int:
        """Fills consecutive buffers, `size` bytes in all. The count is short only at the end of the file."""
        whole = as_bytes(buffers[0]) if len(buffers) == 1 else memoryview(bytearray(size))
        count = 0
        while count < size and (got := self.read_into(offset + count, whole[count:])):
            count += got
        if len(buffers) > 1:
            rest = whole[:count]
            for view in map(as_bytes, buffers):
                view[: len(rest)] = rest[: len(view)]
                rest = rest[len(view) :]
        return count

    def map(self, copy_on_write: bool) -> memoryview | None:
        """The file mapped into memory, valid after `close`; None where the store cannot map."""
        return None

    def stored_headers(self) -> Headers | None:
        """Gives the object's headers, or None where the store keeps none."""
        return None

    def close(self) -> None:
        """Frees whatever the reader holds."""
        return None


class Writer(ABC):
    """Writes one file from front to back, from one thread at a time. It ends with `close` or `abort`."""

    start = 0  # the file's length when it was opened
    version: Hashable = None  # of the file that `close` made, where the store's answer tells it
    survives_fork = False  # it holds back no bytes, and a forked child can go on writing through it

    @abstractmethod
    def write(self, data: memoryview) -> None:
        """Writes all of `data`, which is valid only during the call."""

    def write_some(self, data: memoryview) -> int:
        """Takes the start of `data`, and gives the count. If it fails it has taken nothing, so a log can try again."""
        self.write(data)
        return len(data)

    def count_taken(self) -> int:
        """Gives a count that `write_some` raises in the instant that it takes bytes; always 0 where there is none.

        After Ctrl-C it tells how much of a log has been written, so that no byte is written twice.
        """
        return 0

    def write_gathered(self, buffers: Sequence[Buffer], size: int) -> None:
        """Writes consecutive buffers, `size` bytes in all."""
        self.write(as_bytes(buffers[0] if len(buffers) == 1 else b"".join(buffers)))

    def write_lent(self, buffers: Sequence[Buffer], size: int) -> None:
        """Like `write_gathered`, for buffers that stay as they are until the file's end, and so need no copy."""
        self.write_gathered(buffers, size)

    def flush(self) -> None:
        """Lets other clients see what was written. After a failure, the next flush must publish each byte once."""
        return None

    def sync(self) -> None:
        """Makes what was written survive a power cut."""
        self.flush()

    @abstractmethod
    def close(self) -> None:
        """Lets other clients see what was written, and frees the writer even if that fails."""

    def abort(self) -> None:
        """Frees the writer. With `atomic_upload`, it must drop what was not flushed."""
        self.close()

    def expect(self, size: int, will_sync: bool) -> None:
        """A hint, before the first write, of the final size and of a coming `sync`."""
        return None

    def only_over(self, seen: FileStat | None) -> None:
        """Makes the writer publish only over the version `seen`, or with None, only if there is no file.

        It is called before the first write, under `atomic_upload`. The failure is ABORTED or ALREADY_EXISTS. A store
        without such a condition does what it can.
        """
        return None

    def skip_check(self) -> None:
        """Says that the condition of `only_over` only guards against late requests, and is worth no request itself."""
        return None

    def prepare(self) -> None:
        """Makes early any request that `close` would need. Call it before the first write, beside other requests."""
        return None

    def keep_old_until_closed(self) -> None:
        """Tells the writer, before the first write, to fail rather than replace a file in two steps."""
        return None

    def use_headers(self, headers: Headers) -> None:
        """Sets the new object's headers, before the first write. A store keeps what it can."""
        return None

    def can_rewrite(self, size: int) -> bool:
        """Whether `write_at` may replace the first `size` bytes later. It is asked before the first write."""
        return False

    def write_at(self, offset: int, data: memoryview) -> None:
        """Writes `data` at an offset. It needs `update_in_place`, or a yes from `can_rewrite`."""
        raise UnimplementedError("this store cannot overwrite part of a file")

    def truncate(self, size: int) -> None:
        """Cuts the file, or extends it with zeros. It needs `update_in_place`."""
        raise UnimplementedError("this store cannot change a file's length")


class PiecewiseWriter(Writer):
    """A writer that implements `write_some`, and gets `write` and `write_gathered` from that."""

    def write(self, data: memoryview) -> None:
        while data:
            data = data[self.write_some(data) :]

    def write_gathered(self, buffers: Sequence[Buffer], size: int) -> None:
        for buffer in buffers:  # joining them first would take as much memory again
            self.write(as_bytes(buffer))


def write_and_close(writer: Writer, data: bytes) -> None:
    """Writes a small file's whole content and closes it, or aborts if the write fails.

    Closing would then publish an empty lease, which names no holder, and which the next writer would have to wait out.
    """
    try:
        writer.write(memoryview(data))
    except BaseException:
        writer.abort()
        raise
    writer.close()


class Lock(ABC):
    """An exclusive lock on one file: a store's own, from `Backend.native_lock`, or a lease."""

    was_abandoned = False  # its file was there already, without a holder
    holder = ""  # for `has_ended`. Empty where the store itself ends whatever a holder was doing

    @abstractmethod
    def try_acquire(self) -> bool:
        """Takes the lock if it is free, without waiting for it, and says whether it did."""

    def check(self) -> None:
        """Gives ABORTED if the lock has passed to someone else."""
        return None

    @abstractmethod
    def release(self, *, leave_file: bool = False) -> None:
        """Lets go of the lock, if it is held. `leave_file` does so as a crash would, for the next writer to see."""


class Backend(ABC):
    """The primitives of one store. A read-only one needs only `stat`, `list_dir` and `open_reader`."""

    guarantees = Guarantees()
    why_read_only = ""  # for the refusal of a write, where a user would expect the store to take one
    reads_by_version = False  # `open_unread` works
    unanswered_changes = 0  # how many writes and deletes so far have got no answer, and so may yet land
    _syntax = SLASHES

    @abstractmethod
    def stat(self, path: str) -> FileStat:
        """Gives the size, time and version of a file or a directory, following links.

        NOT_FOUND must mean that the store said so, never that it could not be asked.
        """

    @abstractmethod
    def list_dir(self, path: str, prefix: str = "") -> Listing:
        """Lists one level. It may leave out names that do not start with `prefix`."""

    @abstractmethod
    def open_reader(self, path: str) -> Reader:
        """Opens a file for reading. Fails unless `path` is a file."""

    def open_writer(self, path: str, mode: WriteMode) -> Writer:
        """Opens a file for writing, in a mode that the store's guarantees allow."""
        raise UnimplementedError("this store cannot write")

    def delete_file(self, path: str) -> None:
        """Removes a file, or a link itself."""
        raise UnimplementedError("this store cannot delete")

    def make_dir(self, path: str) -> None:
        """Makes one directory, which then exists while it is empty."""
        raise UnimplementedError("this store cannot make directories")

    def remove_dir(self, path: str) -> None:
        """Removes one empty directory."""
        raise UnimplementedError("this store cannot remove directories")

    # The rest is optional.

    def open_unread(self, path: str, seen: FileStat | None) -> Reader | None:
        """`open_reader` with no fetch of the file's start; with `seen`, of that version and with no request at all.

        None unless the store `reads_by_version`.
        """
        return None

    def list_few(self, path: str, prefix: str = "") -> Listing | None:
        """`list_dir`, for a caller who can ask for single names instead. None if there are too many to list quickly."""
        return self.list_dir(path, prefix)

    def list_flat(self, path: str, prefix: str = "") -> Mapping[str, FileStat] | None:
        """Every key at any depth below a directory, by its name within it. None has the layer above walk instead.

        A directory's own marker ends in a slash. It may leave out names that do not start with `prefix`.
        """
        return None

    def has_keyless_directories(self, path: str) -> bool:
        """Whether an empty directory below this one may have no key, so that `list_flat` misses it."""
        return False

    def rename(self, source: str, target: str, overwrite: bool) -> bool:
        """Moves a file or a real directory. False has the layer above copy and delete instead."""
        return False

    def copy(self, source: str, target: str) -> bool:
        """Copies inside the store, all or nothing. False has the layer above stream the bytes instead."""
        return False

    def copy_if(self, source: str, target: str, overwrite: bool, seen: FileStat | None) -> bool:
        """`copy`, on the store's own condition: with no target unless `overwrite`, and over `seen` if that is given."""
        return overwrite and self.copy(source, target)

    def stamp(self, path: str, found: FileStat) -> Stamp | None:
        """Gives the stamp of the file that has this stat. None has the layer above look at the bytes instead."""
        return None if found.version is None else Stamp(f"{found.length} {found.mtime_nsec} {found.version}")

    def openness(self, path: str) -> int:
        """How many rights others than its owner have to a file, if the store can tell cheaply."""
        return 0

    def copy_permissions(self, source: str, target: str) -> None:
        """Gives `target` the permissions of `source`, if that exists and the store has any."""
        return None

    def is_more_open(self, path: str, limit: str) -> bool:
        """Whether `path` lets in anyone who may not read `limit`, so that `limit_permissions` would change it."""
        return False

    def limit_permissions(self, path: str, limits: Sequence[str]) -> None:
        """Closes `path` to its group, and to others, if they may not read one of the `limits` that exist."""
        return None

    def open_limited(self, path: str, like: str | None, limits: Sequence[str]) -> Writer:
        """Creates a file with the permissions of `like`, within `limits`.

        Worth overriding where the file can have them from its first instant.
        """
        writer = self.open_writer(path, WriteMode.CREATE)
        try:
            if like:
                self.copy_permissions(like, path)
            self.limit_permissions(path, limits)
        except BaseException:
            with contextlib.suppress(Exception):
                writer.abort()
                self.delete_file(path)
            raise
        return writer

    def make_limited_dir(self, path: str, like: str | None, limits: Sequence[str]) -> None:
        """`make_dir`, with permissions as for `open_limited`."""
        self.make_dir(path)
        self.limit_permissions(path, [like, *limits] if like else limits)

    def link(self, source: str, target: str) -> bool:
        """Gives a file a second, new name, if the store has hard links."""
        return False

    def delete_files(self, paths: Iterable[str]) -> bool:
        """Removes many files in few requests. False has the layer above remove them one by one.

        `paths` is a mapping, from each path to its stat, where the listing has brought those.
        """
        return False

    def delete_version(self, path: str, seen: FileStat) -> None:
        """Removes that version of a file. Where the store has conditions, another version gives ABORTED."""
        self.delete_file(path)

    def unnamed_files(self, path: str) -> Mapping[str, FileStat]:
        """Gives the files below a directory that no tidy path names, such as `/a` for the key `d//a` below `d`.

        The other methods take `path`, a slash and one of these.
        """
        return {}

    def drop_unfinished(self, paths: Sequence[str]) -> None:
        """Frees what uploads to these files of one directory have stored and never finished."""
        return None

    def sync_dir(self, path: str) -> None:
        """Makes the directory's entries survive a power cut."""
        return None

    def is_directory(self, path: str) -> bool:
        """Whether a path is a directory; False if it is missing. Worth overriding where this is cheaper than `stat`."""
        try:
            return self.stat(path).is_directory
        except (FileNotFoundError, NotADirectoryError):
            return False

    def is_link(self, path: str) -> bool:
        """Whether the path itself is a symbolic link."""
        return False

    def real_path(self, path: str) -> str:
        """The same place with every link on the way resolved, as far as the store can tell."""
        return path

    def follow_links(self, path: str) -> str:
        """The file that writing to `path` would change."""
        return path

    def swap(self, path: str, expected: FileStat, data: bytes) -> None:
        """Replaces a small file's content, or gives ABORTED if it has changed since `expected`.

        Leases rest on this. The default leaves a short window, which a conditional write closes.
        """
        if self.stat(path) != expected:
            raise AbortedError("another writer changed the file")
        write_and_close(self.open_writer(path, WriteMode.CREATE), data)

    def signed_url(self, path: str, method: SignedMethod, seconds: int) -> str:
        """A URL with which anyone can make that request of a file for so long, whether or not it exists yet."""
        raise UnimplementedError("this store has no signed URLs; S3, GCS and Azure do")

    def without_checks(self) -> Backend:
        """The same store with no checks of its own behind its conditions, so that `tensorenv check` tries those."""
        return self

    def native_lock(self, path: str) -> Lock | None:
        """A lock that the store frees when its holder dies. None has the layer above use a lease."""
        return None
