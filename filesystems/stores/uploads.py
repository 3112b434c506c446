"""Writing to an object store: uploads in concurrent parts, and appends that keep the old bytes."""

from __future__ import annotations

import contextlib
import io
import secrets
import tempfile
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from ..backend import Buffer, WriteMode, Writer, as_bytes
from ..errors import (
    AbortedError,
    AlreadyExistsError,
    FailedPreconditionError,
    NotFoundError,
    OpError,
    UnavailableError,
)
from .objects import ObjectReader, ObjectStore, Put
from .requests import TRANSIENT

PART_BYTES = 16 << 20
_PARTS_IN_FLIGHT = 5
_MOST_PARTS = 9000  # S3 allows 10,000
_APPEND_CONFLICTS = 20


class Upload:
    """One new object, which appears at `finish`. Up to one part's worth is a single request."""

    def __init__(self, store: ObjectStore, key: str, *, if_absent: bool = False, if_version: Any = None) -> None:
        self._store = store
        self._put = Put(key, secrets.token_hex(12), if_absent, if_version)
        self._part_bytes = PART_BYTES
        self._upload: str | None = None
        self._pending = io.BytesIO()
        self._sent_bytes = 0
        self._parts: dict[int, Future[Any]] = {}
        self._in_flight: list[Future[Any]] = []
        self._size_is_known = False
        self._hold_first = False
        self._first: io.BytesIO | None = None
        self._broken = False

    def expect(self, size: int) -> None:
        self._size_is_known = True
        self._part_bytes = PART_BYTES * max(1, -(-size // (_MOST_PARTS * PART_BYTES)))

    def hold_start(self, size: int) -> bool:
        """Keeps the first part back until `finish`, so that `rewrite` can change it."""
        self._hold_first = self._store.parts_in_any_order and size <= self._part_bytes
        return self._hold_first

    def rewrite(self, offset: int, data: memoryview) -> None:
        (self._first or self._pending).getbuffer()[offset : offset + len(data)] = data

    def write(self, data: memoryview) -> None:
        self._require_whole()
        self._broken = True
        while data:
            if self._pending.tell() == self._part_bytes:
                self._send_pending()
                self._pending = io.BytesIO(bytes(self._part_bytes))  # growing it would fragment the heap
            data = data[self._pending.write(data[: self._part_bytes - self._pending.tell()]) :]
        self._broken = False

    def _require_whole(self) -> None:
        if self._broken:
            raise FailedPreconditionError("an earlier write failed, so the upload is incomplete")

    def _take_pending(self) -> bytes:
        pending, self._pending = self._pending, io.BytesIO()
        pending.truncate()
        return pending.getvalue()

    def _send_pending(self) -> None:
        data = self._take_pending()
        if self._hold_first and self._first is None:
            self._first = io.BytesIO(data)
        else:
            self._send(len(self._parts) + 1 + (self._first is not None), self._sent_bytes, data)
        self._sent_bytes += len(data)
        if self._parts and len(self._parts) % 1000 == 0 and not self._size_is_known:
            self._part_bytes *= 2  # so as not to run out of part numbers

    def _send(self, number: int, offset: int, data: bytes) -> None:
        store = self._store
        if self._upload is None:
            self._upload = store.run(store.begin_upload, self._put)
        while len(self._in_flight) >= (_PARTS_IN_FLIGHT if store.parts_in_any_order else 1):
            self._in_flight.pop(0).result()
        self._parts[number] = store.start(store.put_part, self._put, self._upload, number, offset, data, size=len(data))
        self._in_flight.append(self._parts[number])

    def finish(self) -> None:
        store = self._store
        try:
            self._require_whole()
            if not self._sent_bytes:
                data = self._take_pending()
                self._commit(len(data), store.put, data)
                return
            if self._first is not None:
                self._send(1, 0, self._first.getvalue())
            self._send_pending()
            receipts = [part.result() for _, part in sorted(self._parts.items())]
            self._commit(self._sent_bytes, store.finish_upload, self._upload, receipts, self._sent_bytes)
        except BaseException:
            self.cancel()
            raise

    def _commit(self, size: int, request: Any, *arguments: Any) -> None:
        store, put = self._store, self._put
        in_doubt = False

        async def landed(driver: Any) -> bool:
            try:
                return (await store.head(driver, put.key))[1] == put.write_id
            except Exception as error:
                if isinstance(store.translate(error), NotFoundError):
                    return False
                raise

        async def attempt(driver: Any) -> None:
            # After a lost answer, sending again could undo a later write or fail on our own object.
            nonlocal in_doubt
            if in_doubt and await landed(driver):
                return
            try:
                await request(driver, put, *arguments)
            except BaseException as error:
                in_doubt = in_doubt or isinstance(store.translate(error), TRANSIENT)
                raise

        try:
            store.run(attempt, size=size)
        except OpError as error:
            # Even a refusal may be of a repeat: aiohttp sends a PUT again, unseen, when a reused connection drops.
            if isinstance(error, (*TRANSIENT, AbortedError, NotFoundError)):
                with contextlib.suppress(OpError):
                    if store.run(landed, retry=False):
                        return
            if isinstance(error, AbortedError) and put.if_absent:
                raise AlreadyExistsError("the file exists") from error
            if isinstance(error, AbortedError) and in_doubt:
                raise UnavailableError("the answer was lost and the file has changed since") from error
            raise

    def cancel(self) -> None:
        self._broken = True
        self._pending = io.BytesIO()
        for part in self._in_flight:
            part.cancel()
        upload, self._upload = self._upload, None
        if upload is not None:
            with contextlib.suppress(OpError):  # unfinished parts are invisible
                self._store.run(self._store.cancel_upload, self._put, upload, retry=False)


class ObjectWriter(Writer):
    """Streams a new object. Bytes after a flush, or for an append, wait in a spool until the next flush."""

    def __init__(self, store: ObjectStore, key: str, mode: WriteMode) -> None:
        self._store = store
        self._key = key
        self._spool = tempfile.SpooledTemporaryFile(PART_BYTES)  # noqa: SIM115
        self._upload: Upload | None = None
        self._must_create = False
        if mode is WriteMode.APPEND:
            found = store.find_object(key)
            self.start = found.length if found else 0
            self._must_create = found is None
        else:
            self._upload = Upload(store, key, if_absent=mode is WriteMode.EXCLUSIVE)

    def expect(self, size: int, will_sync: bool) -> None:
        if self._upload:
            self._upload.expect(size)

    def can_rewrite(self, size: int) -> bool:
        return self._upload is not None and self._upload.hold_start(size)

    def write_at(self, offset: int, data: memoryview) -> None:
        assert self._upload is not None
        self._upload.rewrite(offset, data)

    def write(self, data: memoryview) -> None:
        (self._upload or self._spool).write(data)

    def write_gathered(self, buffers: Sequence[Buffer], size: int) -> None:
        for buffer in buffers:  # joining them first would take as much memory again
            self.write(as_bytes(buffer))

    def flush(self) -> None:
        if self._upload:
            self._upload.finish()
            self._upload = None
        elif self._spool.tell() or self._must_create:
            for tries_left in reversed(range(_APPEND_CONFLICTS)):
                try:
                    self._append_spool()
                    break
                except (AbortedError, AlreadyExistsError):  # another writer got in first; go after its bytes
                    if not tries_left:
                        raise
            self._spool.seek(0)
            self._spool.truncate()
            self._must_create = False

    def _append_spool(self) -> None:
        old = self._store.find_object(self._key)
        upload = Upload(self._store, self._key, if_absent=old is None, if_version=old and old.version)
        try:
            if old:
                upload.expect(old.length + self._spool.tell())
                reader = ObjectReader(self._store, self._key, old)
                chunk = memoryview(bytearray(min(old.length, PART_BYTES)))
                for offset in range(0, old.length, PART_BYTES):
                    upload.write(chunk[: reader.read_into(offset, chunk)])
            self._spool.seek(0)
            while data := self._spool.read(PART_BYTES):
                upload.write(memoryview(data))
            upload.finish()
        except BaseException:
            upload.cancel()
            raise
        finally:
            self._spool.seek(0, 2)

    def close(self) -> None:
        with self._spool:
            self.flush()

    def abort(self) -> None:
        with self._spool:
            if self._upload:
                self._upload.cancel()
