"""Writes an object: one upload, and then appends that keep the old bytes and headers."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from ...core.backend import Buffer, FileStat, Headers, PiecewiseWriter, WriteMode, as_bytes
from ...core.logs import logger
from ...errors import AbortedError, AlreadyExistsError, InvalidArgumentError, UnseenError
from ...streams.spool import Spool
from .changes import Deletion, Extension, Publication
from .client import Client, Content, Head, ObjectReader, OtherKindError
from .upload import Upload

_log = logger(__name__)
T = TypeVar("T")

_CHUNK_BYTES = 16 << 20
_IN_PLACE_BYTES = 4 << 20  # the largest block that every version of Azure's API appends
_APPEND_CONFLICTS = 20
_WORTH_LENDING = 1 << 12  # a smaller buffer costs less to copy than to keep track of


class _Append(NamedTuple):
    change: Upload | Extension
    offset: int  # where the new bytes begin in the object
    span: range  # which of the spool's bytes they are
    reuses: bool = False


class ObjectWriter(PiecewiseWriter):
    """Streams a new object. Bytes after a flush, or for an append, wait in a spool until the next flush."""

    def __init__(self, store: Client, key: str, mode: WriteMode) -> None:
        self._store = store
        self._key = key
        self._spool = Spool()
        self._published = 0  # of the spool's bytes
        self._upload: Upload | None = None
        self._append: _Append | None = None  # one that has failed is sent again as it was, since it may have landed
        self._content: Content | None = None  # what we published last, which so need not be downloaded
        self._may_reuse = True
        self._must_create = False
        self._conflicts = 0
        self._must_keep_old = False
        self._is_adding_to_anothers = mode is WriteMode.APPEND  # a stream of our own goes on in its own encoding
        if mode is WriteMode.APPEND:
            old = self._find_old()
            self.start = old.stat.length if old else 0
            self._must_create = old is None
        else:
            self._upload = Upload(store, Publication(store, key, if_absent=mode is WriteMode.EXCLUSIVE))

    def _find_old(self) -> Head | None:
        try:
            old = self._store.find_head(self._key)
        except UnseenError:
            if self._conflicts:
                raise
            return None  # if it does exist, the condition on creating it fails
        if old and self._is_adding_to_anothers:
            old.headers.require_unencoded()
        return old

    def _upload_over(self, seen: FileStat | None) -> Upload:
        condition = Publication(self._store, self._key, if_absent=seen is None, if_version=seen and seen.version)
        return Upload(self._store, condition)

    def only_over(self, seen: FileStat | None) -> None:
        self._upload = self._upload_over(seen)

    def skip_check(self) -> None:
        if self._upload:
            self._upload.publication.is_worth_a_check = False

    def prepare(self) -> None:
        if self._upload:
            self._upload.publication.look_ahead()

    def keep_old_until_closed(self) -> None:
        self._must_keep_old = True

    def use_headers(self, headers: Headers) -> None:
        if self._upload:
            self._upload.use_headers(headers)

    def expect(self, size: int, will_sync: bool) -> None:
        if self._upload:
            self._upload.expect(size)
            self._upload.prefer_any_order(size)

    def can_rewrite(self, size: int) -> bool:
        return self._upload is not None and self._upload.hold_start(size)

    def write_at(self, offset: int, data: memoryview) -> None:
        assert self._upload is not None
        self._upload.rewrite(offset, data)

    def _replacing_any_kind(self, step: Callable[[], T]) -> T:
        """Runs `step`.

        If an object of another kind is in the way and need not be kept, deletes it and runs it again.
        """
        try:
            return step()
        except OtherKindError:
            if self._must_keep_old:
                raise
        if seen := self._store.find_object(self._key):  # as opening a file with `w` empties it
            Deletion(self._store, self._key, seen.version).send()
        return step()

    def write_some(self, data: memoryview) -> int:
        if (upload := self._upload) and not upload.is_sealed:
            return self._replacing_any_kind(lambda: upload.write_some(data))
        return self._spool.write_some(data)

    def count_taken(self) -> int:
        return self._spool.size + (self._upload.size if self._upload else 0)

    def write_lent(self, buffers: Sequence[Buffer], size: int) -> None:
        if not (upload := self._upload) or upload.is_sealed:
            return self.write_gathered(buffers, size)
        for view in map(as_bytes, buffers):
            is_lent = len(view) >= _WORTH_LENDING
            while view:
                view = view[upload.write_some(view, is_lent) :]

    def flush(self) -> None:
        if self._upload:
            self._replacing_any_kind(self._upload.finish)
            self.version, self._content, self._upload = self._upload.publication.answer, self._upload.content, None
        self._conflicts = 0
        while self._published < self._spool.size or self._must_create:
            try:
                self._append_spool()
            except (AbortedError, AlreadyExistsError):  # another writer got in first; go after its bytes
                self._conflicts += 1
                if self._conflicts == _APPEND_CONFLICTS:
                    raise
        self._spool.clear()
        self._published = 0

    def _append_spool(self) -> None:
        self.version = None
        append = self._append = self._append or self._prepare_append()
        try:
            append.change.finish()
            self._content = append.change.content
        except InvalidArgumentError as error:
            if not append.reuses:
                raise
            _log.info("rewriting %s, since the store has refused to build on its bytes: %s", self._key, error)
            self._append, self._may_reuse = None, False
            return append.change.cancel()
        except (AbortedError, AlreadyExistsError):
            has_landed = append.change.unanswered and self._object_holds(append)
            self._append = None
            append.change.cancel()
            if not has_landed:
                raise
        self._append, self._must_create, self._published = None, False, append.span.stop

    def _spool_chunks(self, span: range) -> Iterator[bytes]:
        return (self._spool.read(start, min(start + _CHUNK_BYTES, span.stop)) for start in span[::_CHUNK_BYTES])

    def _prepare_append(self) -> _Append:
        old, span = self._find_old(), range(self._published, self._spool.size)
        length = old.stat.length if old else 0
        if old and old.grows_in_place and span:
            span = span[:_IN_PLACE_BYTES]
            block = self._spool.read(span.start, span.stop)
            return _Append(Extension(self._store, self._key, length, block), length, span)
        upload = self._upload_over(old.stat if old else None)
        try:
            reuses = old is not None and self._start_with(old, upload, len(span))
            for data in self._spool_chunks(span):
                upload.write(memoryview(data))
        except BaseException:
            upload.cancel()
            raise
        return _Append(upload, length, span, reuses)

    def _start_with(self, old: Head, upload: Upload, more: int) -> bool:
        """Begins the upload with the old object's headers and bytes. True if those bytes can stay on the store."""
        store, length = self._store, old.stat.length
        held = (each for each in (self._content, *store.closed_logs.copy()) if each)
        data = next((each.data for each in held if each[:2] == (self._key, old.stat.version)), b"")
        reader = ObjectReader(store, self._key, old, data)
        upload.use_headers(reader.stored_headers())
        upload.expect(length + more)
        if self._may_reuse and length >= store.reuses_from and upload.follow(old.stat, more):
            return True
        upload.must_have_parts = store.reuses_only_parts and length + more >= store.reuses_from
        chunk = memoryview(bytearray(min(length, _CHUNK_BYTES)))
        for offset in range(0, length, _CHUNK_BYTES):
            upload.write(chunk[: reader.read_into(offset, chunk)])
        return False

    def _object_holds(self, append: _Append) -> bool:
        """Whether the object has the append's bytes at their offset.

        Another appender may have written since ours landed, and then only the bytes can tell.
        """
        if (found := self._store.find_head(self._key)) is None:
            return False
        reader, offset = ObjectReader(self._store, self._key, found), append.offset
        for ours in self._spool_chunks(append.span):
            theirs = memoryview(bytearray(len(ours)))
            if theirs[: reader.read_into(offset, theirs)] != ours:
                return False
            offset += len(ours)
        return True

    def close(self) -> None:
        try:
            self.flush()
            if self._content and self._is_adding_to_anothers and len(self._content.data) < self._store.reuses_from:
                self._store.closed_logs.append(self._content)
        finally:
            self.abort()

    def abort(self) -> None:
        self._content = None
        self._spool.clear()
        for change in filter(None, (self._upload, self._append and self._append.change)):
            change.cancel()
