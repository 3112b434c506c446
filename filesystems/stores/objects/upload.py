"""One new object, sent in concurrent parts."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import io
from concurrent.futures import Future
from typing import Any

from ...core.backend import FileStat, Headers
from ...errors import OpError
from .changes import Publication
from .client import Client, Content

PART_BYTES = 16 << 20
_PARTS_IN_FLIGHT = 5
_MOST_PARTS = 9000  # S3 allows 10,000
_PARTS_PER_DOUBLING = 125  # which brings the last thousand up to 4 GiB each


@dataclasses.dataclass
class _Part:
    number: int
    offset: int
    data: bytes
    receipt: Future[Any]
    may_resend: bool = False  # the caller has been told of a failure since it was sent


class Upload:
    """One new object, which appears at `finish`. Up to one part's worth is a single request.

    A call that fails loses nothing and can be made again, until `cancel`.
    """

    def __init__(self, store: Client, publication: Publication) -> None:
        self._store = store
        self.publication = publication
        self.is_sealed = False  # `finish` was called, so it takes no more bytes
        self._part_bytes = PART_BYTES
        self._upload: str | None = None
        self._pending = io.BytesIO()
        self._sent_bytes = 0
        self._part_count = 0
        self._in_flight: collections.deque[_Part] = collections.deque()
        self._spare: list[bytes] = []
        self._receipts: dict[int, Any] = {}
        self._size_is_known = False
        self._hold_first = False
        self._first: io.BytesIO | None = None
        self.must_have_parts = False
        self.content: Content | None = None  # once it is finished, if one request has taken all of it

    @property
    def unanswered(self) -> int:
        return self.publication.unanswered

    def use_headers(self, headers: Headers) -> None:
        self.publication.put = self.publication.put._replace(headers=headers)

    def expect(self, size: int) -> None:
        self._size_is_known = True
        self._part_bytes = PART_BYTES * max(1, -(-size // (_MOST_PARTS * PART_BYTES)))

    def follow(self, old: FileStat, size: int) -> bool:
        """Starts with the object's present bytes, if the store can keep them. `size` more are to come."""
        if begun := self._store.begin_after(self.publication.put, old, -(-size // self._part_bytes)):
            self._upload, receipts = begun
            self._receipts, self._part_count, self._sent_bytes = dict(enumerate(receipts, 1)), len(receipts), old.length
        return bool(begun)

    def hold_start(self, size: int) -> bool:
        """Keeps the first part back until `finish`, so that `rewrite` can change it."""
        self._hold_first = self._store.parts_in_any_order and size <= self._part_bytes
        return self._hold_first

    def rewrite(self, offset: int, data: memoryview) -> None:
        (self._first or self._pending).getbuffer()[offset : offset + len(data)] = data

    def write(self, data: memoryview) -> None:
        while data:
            data = data[self.write_some(data) :]

    def write_some(self, data: memoryview) -> int:
        if data and self._pending.tell() == self._part_bytes:
            self._send_pending()
            # Growing it would fragment the heap, and new memory costs as much as the copy into it.
            self._pending = io.BytesIO(self._spare.pop() if self._spare else bytes(self._part_bytes))
        return self._pending.write(data[: self._part_bytes - self._pending.tell()])

    def _send_pending(self) -> None:
        self._pending.truncate()
        if self._hold_first and not self._part_count:
            self._first = self._pending
        else:
            self._send(self._part_count + 1, self._sent_bytes, self._pending.getvalue())
        self._sent_bytes += self._pending.tell()
        self._part_count += 1
        self._pending = io.BytesIO()
        # R2 takes only equal parts, so they grow only when the numbers are about to run out.
        if self._part_count >= _MOST_PARTS and self._part_count % _PARTS_PER_DOUBLING == 0 and not self._size_is_known:
            self._part_bytes *= 2

    def _send(self, number: int, offset: int, data: bytes) -> None:
        if self._upload is None:
            self._upload = self._store.run(self._store.begin_upload, self.publication.put)
        while len(self._in_flight) >= (_PARTS_IN_FLIGHT if self._store.parts_in_any_order else 1):
            self._await_oldest()
        self._in_flight.append(self._start(number, offset, data))

    def _start(self, number: int, offset: int, data: bytes) -> _Part:
        store, put = self._store, self.publication.put
        receipt = store.start(store.put_part, put, self._upload, number, offset, data, size=len(data))
        return _Part(number, offset, data, receipt)

    def _await_oldest(self) -> None:
        part = self._in_flight[0]
        if part.may_resend and part.receipt.exception():
            part = self._in_flight[0] = self._start(part.number, part.offset, part.data)
        try:
            self._receipts[part.number] = part.receipt.result()
        except OpError:
            for each in self._in_flight:
                each.may_resend = True
            raise
        self._spare = [self._in_flight.popleft().data]  # a BytesIO changes bytes in place only if nobody else has them

    def finish(self) -> None:
        self.is_sealed = True
        if not (self._part_count or self.must_have_parts):
            self.publication.send_repeatable(self._store.put, data := self._pending.getvalue(), size=len(data))
            self.content = Content(self.publication.put.key, self.publication.answer, data)
            return
        if self._first is not None:
            self._send(1, 0, self._first.getvalue())
            self._first = None
        if self._pending.tell():
            self._send_pending()
        while self._in_flight:
            self._await_oldest()
        receipts, size = [receipt for _, receipt in sorted(self._receipts.items())], self._sent_bytes
        self.publication.send(self._store.finish_upload, self._upload, receipts, size, size=size)
        self._store.after_upload(self.publication.put, self._upload)

    def cancel(self) -> None:
        self._pending, self._spare = io.BytesIO(), []
        while self._in_flight:
            self._in_flight.pop().receipt.cancel()
        upload, self._upload = self._upload, None
        if upload is not None:
            with contextlib.suppress(OpError):  # unfinished parts are invisible
                self._store.run(self._store.cancel_upload, self.publication.put, upload, retry=False)
            self._store.after_upload(self.publication.put, upload)
