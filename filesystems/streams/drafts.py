"""Holds the content of a file that is open for writing, as a *draft* that can be read and written at any offset.

Stores differ in what they allow, so there is a kind of draft for each case. `duplex` puts a raw stream on top.

| draft | for | keeps locally |
|---|---|---|
| InPlace | a store that can overwrite part of a file | nothing |
| Stream | a new file on any other store | its first bytes, and all that is written after a seek |
| Appending | the modes `a` and `a+` | nothing |
| LocalCopy | changing bytes that such a store has already | the whole file |
"""

from __future__ import annotations

from abc import ABC, abstractmethod

from ..core import checks, fsync, parallel
from ..core.backend import Headers, WriteMode
from ..core.conditions import ANY, Condition, if_allowed
from ..core.location import Location
from ..errors import AbortedError, FailedPreconditionError
from .ahead import ReadAhead
from .reading import RandomAccessFile
from .spool import Spool
from .writing import StagedFile, WritableFile

_HELD_BYTES = 16 << 20  # a file up to this size can seek without a request
_HEADER_BYTES = 1 << 20
_ANY_SIZE = 1 << 62
_CHUNK_BYTES = 4 << 20


class AlreadySentError(Exception):
    """A Stream cannot reach those bytes any more. Nothing has changed, and `as_copy` gives a draft that can."""


class Draft(ABC):
    """The content of a file that is open for writing. Others are sure to see a change only once it is published."""

    @property
    @abstractmethod
    def size(self) -> int:
        """The file's length. It is worked out from what holds the bytes, so that it is right even after Ctrl-C."""

    @abstractmethod
    def read_into(self, offset: int, view: memoryview) -> int:
        """Fills `view` from an offset, and gives the count, which is short only at the end of the file."""

    @abstractmethod
    def write_some(self, offset: int, view: memoryview) -> int:
        """Takes the start of `view`, and gives the count. If it fails it has taken nothing."""

    @abstractmethod
    def truncate(self, size: int) -> None:
        """Cuts the file, or extends it with zeros."""

    @abstractmethod
    def publish(self, durable: bool) -> None:
        """Lets others see the file as it is now. It can be repeated after a failure."""

    @abstractmethod
    def close(self) -> None:
        """Publishes it, and frees it. For a staged file this is the commit."""

    @abstractmethod
    def abort(self) -> None:
        """Frees it, and drops what has not been published. It never fails."""

    def expect_seeks(self) -> None:
        """Says that the writer is one that moves about in its file."""
        return None

    def drop_parents_bytes(self) -> None:
        """In a forked child: lets go of whatever the parent has yet to write."""
        return None


class _Written(Draft):
    """A draft whose bytes go straight to a writer, and are read back from the store."""

    def __init__(self, file: WritableFile) -> None:
        self._file = file
        self._reader: RandomAccessFile | None = None

    @property
    def size(self) -> int:
        return self._file.tell()

    def read_into(self, offset: int, view: memoryview) -> int:
        if self._reader is None:
            self._file.flush()
            self._reader = RandomAccessFile(self._file.written)
        return self._reader.read_into(offset, view)

    def _close_reader(self) -> None:
        """Drops the reader before any change, since a reader may keep to the version that it opened."""
        reader, self._reader = self._reader, None
        if reader is not None:
            reader.close()

    def publish(self, durable: bool) -> None:
        if durable:
            self._file.sync()
        else:
            self._file.flush()

    def close(self) -> None:
        with self._file:
            self._close_reader()

    def abort(self) -> None:
        self._reader = None
        self._file.abort()


class InPlace(_Written):
    """A draft on a store that can overwrite part of a file, where each change goes straight to the file."""

    def write_some(self, offset: int, view: memoryview) -> int:
        self._close_reader()
        self._file.write_at(offset, view)
        return len(view)

    def truncate(self, size: int) -> None:
        self._close_reader()
        self._file.truncate(size)


class Appending(_Written):
    """A draft in which each write goes to the end, whatever its offset."""

    _from_others = 0  # how many bytes other appenders are known to have added

    @property
    def size(self) -> int:
        return self._file.tell() + self._from_others

    def read_into(self, offset: int, view: memoryview) -> int:
        if count := super().read_into(offset, view):
            self._from_others += max(offset + count - self.size, 0)
        return count

    def write_some(self, offset: int, view: memoryview) -> int:
        self._close_reader()
        return self._file.append_some(view)

    def truncate(self, size: int) -> None:
        self._close_reader()
        self._file.flush()
        if size != checks.require(self._file.written).length:
            self._file = _truncated(self._file, size)
        self._from_others = size - self._file.tell()


def _truncated(file: WritableFile, size: int) -> WritableFile:
    """Changes the length of a file that is open for appending, and gives one that goes on at its new end.

    On a failure it leaves `file` open.
    """
    whole = open_draft(file.written, WriteMode.UPDATE, will_read=False)
    try:
        whole.truncate(size)
        whole.close()
    finally:
        whole.abort()
    file.close()
    return WritableFile(file.written, WriteMode.APPEND)


class Stream(Draft):
    """A new file on a store that takes bytes only in order. The store has the first of them, and a spool the rest.

    A writer that never seeks uses the spool only for its first 16 MiB, which stay in memory. Once it has sought, all
    its further bytes wait there until they are published.
    """

    def __init__(self, file: WritableFile) -> None:
        self._file = file
        self._held = Spool()
        self._held_from = 0  # where the spool's first byte lies in the file, while it has any
        self._has_sought = False
        # Most stores can keep an upload's first part back, so that a header can be filled in last.
        self._rewritable = next((size for size in (_ANY_SIZE, _HEADER_BYTES) if file.can_rewrite(size)), 0)

    @property
    def size(self) -> int:
        return self._held_from + self._held.size if self._held.size else self._file.tell()

    def expect_seeks(self) -> None:
        self._has_sought = True

    def _in_spool(self, offset: int) -> int:
        """Where the spool has that offset. Only a file that is staged beside its target gives sent bytes back."""
        if offset < self._file.tell():
            if not (isinstance(self._file, StagedFile) and self._file.is_beside_target):
                raise AlreadySentError
            self._send_held()
            self._held_from, self._has_sought = 0, True
            self._file.rewind(self._held.add)
        elif not self._held.size:
            self._held_from = self._file.tell()
        return offset - self._held_from

    def read_into(self, offset: int, view: memoryview) -> int:
        return _read_spool(self._held, self._in_spool(offset), view)

    def write_some(self, offset: int, view: memoryview) -> int:
        sent = self._file.tell()
        if offset < sent and min(offset + len(view), sent) <= self._rewritable:
            view = view[: sent - offset]
            self._file.write_at(offset, view)
            return len(view)
        is_still_small = not sent and offset + len(view) <= _HELD_BYTES
        if self._has_sought or offset != self.size or is_still_small:
            return self._held.write_some_at(self._in_spool(offset), view)
        self._send_held()
        return self._file.append_some(view)

    def truncate(self, size: int) -> None:
        self._held.truncate(self._in_spool(size))

    def _send_held(self) -> None:
        """Sends the spool to the store. After a failure it goes on from the first byte that the store has not taken."""
        while self._held.size and (start := self._file.tell() - self._held_from) < self._held.size:
            self._file.append_some(memoryview(self._held.read(start, start + _CHUNK_BYTES)))
        self._held.clear()

    def publish(self, durable: bool) -> None:
        if isinstance(self._file, StagedFile):  # which shows nothing before its commit, so its bytes may as well wait
            return
        self._send_held()
        self._rewritable = 0
        if durable:
            self._file.sync()
        else:
            self._file.flush()

    def as_copy(self) -> LocalCopy:
        """Publishes what it has, since no store hands back an unfinished upload, and goes on from that."""
        self.publish(durable=False)
        published = RandomAccessFile(self._file.written)
        if published.size != self.size or self._file.version not in (None, published.stat.version):
            raise AbortedError("another writer has changed the file")
        copy = LocalCopy(self._file.written, published)
        self.close()
        return copy

    def close(self) -> None:
        try:
            self._send_held()
            self._file.close()
        finally:
            self.abort()

    def abort(self) -> None:
        self._held.clear()
        self._file.abort()

    def drop_parents_bytes(self) -> None:
        self._held, self._has_sought, self._rewritable = Spool(), False, 0


class LocalCopy(Draft):
    """A whole file, changed here and uploaded by each `publish` that follows a change.

    It begins as `stored`, which is fetched only at the first change, or empty.
    """

    def __init__(self, location: Location, stored: RandomAccessFile | None, over: Condition = ANY) -> None:
        self._location = location.following_links().absolute()
        self._over = over
        self._stored = stored
        self._ahead = ReadAhead(stored) if stored else None
        self._copy = Spool()
        self._headers: Headers | None = None
        self._is_published = stored is not None
        self._is_parents = False

    @property
    def size(self) -> int:
        return self._stored.size if self._stored else self._copy.size

    def _fetch(self, size: int) -> None:
        """Before a change: downloads the first `size` bytes, unless the copy has been made."""
        self._require_own()
        if (stored := self._stored) is None:
            return
        self._headers = stored.stored_headers()
        (self._headers or Headers()).require_unencoded()
        self._copy.clear()
        room = memoryview(bytearray(min(size, stored.request_bytes * stored.concurrency, 4 * _HELD_BYTES)))
        while missing := size - self._copy.size:
            if not (count := stored.read_in_parts(self._copy.size, room[:missing])):
                raise AbortedError("another writer has cut the file short")
            self._copy.add(room[:count])
        self._stored = self._ahead = None
        stored.close()

    def _require_own(self) -> None:
        if self._is_parents:
            raise FailedPreconditionError("its local copy belongs to the process that opened it: open it again")

    def read_into(self, offset: int, view: memoryview) -> int:
        if self._ahead:
            return self._ahead.read_into(offset, view)
        self._require_own()
        return _read_spool(self._copy, offset, view)

    def write_some(self, offset: int, view: memoryview) -> int:
        self._fetch(self.size)
        self._is_published = False
        return self._copy.write_some_at(offset, view)

    def truncate(self, size: int) -> None:
        self._fetch(min(size, self.size))
        self._is_published = False
        self._copy.truncate(size)

    def publish(self, durable: bool) -> None:
        if self._is_published:
            return
        with StagedFile(self._location, over=self._over, size=self.size) as upload:
            upload.use_headers(self._headers)
            for start in range(0, self.size, _CHUNK_BYTES):
                upload.append(self._copy.read(start, start + _CHUNK_BYTES))
        self._over, self._is_published = ANY, True
        fsync.sync_dir(self._location.parent)

    def close(self) -> None:
        self.publish(durable=False)
        self.abort()

    def abort(self) -> None:
        self._copy.clear()
        if self._stored is not None:
            self._stored.close()

    def drop_parents_bytes(self) -> None:
        self._is_parents = self._is_published = True


def _read_spool(spool: Spool, offset: int, view: memoryview) -> int:
    stop = min(offset + len(view), spool.size)
    for start in range(offset, stop, _CHUNK_BYTES):
        data = spool.read(start, min(start + _CHUNK_BYTES, stop))
        view[start - offset : start - offset + len(data)] = data
    return max(stop - offset, 0)


def open_draft(location: Location, mode: WriteMode, *, will_read: bool) -> Draft:
    """Opens a file as `open` would, with the cheapest draft that its store allows."""
    location.require_writable()
    if mode is WriteMode.APPEND:
        return Appending(WritableFile(location, mode))
    if location.backend.guarantees.update_in_place:
        return InPlace(WritableFile(location, mode))
    if mode is WriteMode.UPDATE:
        return LocalCopy(location, RandomAccessFile(location))
    if not will_read:
        return Stream(WritableFile(location, mode))
    if mode is WriteMode.EXCLUSIVE:
        checks.require_absent(location)
    parallel.together(location, *checks.for_new_file(location))
    return LocalCopy(location, None, if_allowed(mode is not WriteMode.EXCLUSIVE))


def staged_draft(file: StagedFile, *, will_read: bool) -> Draft:
    """The draft for a file that shows only when it is closed."""
    if file.written.backend.guarantees.update_in_place and file.is_beside_target and file.can_rewrite(_ANY_SIZE):
        return InPlace(file)
    draft = Stream(file)
    if will_read:
        draft.expect_seeks()
    return draft
