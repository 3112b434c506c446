"""Uploads one new object, in concurrent parts."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import io
from concurrent.futures import Future
from typing import Any

from ...core import parallel
from ...core.backend import FileStat, Headers
from ...errors import OpError
from ..shared.ranges import Scattered
from .changes import Publication
from .client import Client, Content

PART_BYTES = 16 << 20
_PARTS_IN_FLIGHT = 12
_COPIED_PARTS_IN_FLIGHT = 5  # those take memory of their own
_MOST_PARTS = 9000  # S3 allows 10,000
_PARTS_PER_DOUBLING = 125  # which brings the last thousand up to 4 GiB each


class _Pending:
    """The bytes of the next part: copies, with the caller's own memory in between."""

    def __init__(self, spare: bytes = b"") -> None:
        self.copies = io.BytesIO(spare)
        self._lent: list[memoryview] = []
        self._copied_before: list[int] = []  # for each lent view, how many copied bytes precede it
        self._lent_bytes = 0

    def __len__(self) -> int:
        return self.copies.tell() + self._lent_bytes

    def lend(self, data: memoryview) -> int:
        """Adds bytes without copying them, and gives their count."""
        self._lent.append(data)
        self._copied_before.append(self.copies.tell())
        self._lent_bytes += len(data)
        return len(data)

    def copied(self) -> bytes:
        self.copies.truncate()
        return self.copies.getvalue()

    def content(self) -> Scattered:
        copied, views, done = memoryview(self.copied()), [], 0
        for before, lent in zip(self._copied_before, self._lent, strict=True):
            views += [copied[done:before], lent] if before > done else [lent]
            done = before
        return Scattered([*views, copied[done:]])

    def joined(self) -> bytes:
        return bytes(self.content()) if self._lent else self.copied()


@dataclasses.dataclass
class _Part:
    number: int
    offset: int
    data: _Pending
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
        self._upload: Any = None
        self._takes_any_order = store.parts_in_any_order
        self._pending = _Pending()
        self._sent_bytes = 0
        self._part_count = 0
        self._in_flight: collections.deque[_Part] = collections.deque()
        self._spare: list[bytes] = []
        self._receipts: dict[int, Any] = {}
        self._size_is_known = False
        self._hold_first = False
        self._first: _Pending | None = None
        self.must_have_parts = False
        self.content: Content | None = None  # once it is finished, if one request has taken all of it

    @property
    def unanswered(self) -> int:
        return self.publication.unanswered

    @property
    def size(self) -> int:
        return self._sent_bytes + len(self._pending)

    def use_headers(self, headers: Headers) -> None:
        """Sets the headers that the object will have."""
        self.publication.put = self.publication.put._replace(headers=headers)

    def expect(self, size: int) -> None:
        """Chooses a size of part with which `size` bytes stay within the limit on the number of parts."""
        self._size_is_known = True
        self._part_bytes = PART_BYTES * max(1, -(-size // (_MOST_PARTS * PART_BYTES)))

    def prefer_any_order(self, size: int) -> None:
        """Switches a large upload to the kind whose parts go in parallel, on a store whose usual kind is serial.

        It is only for a file that is written in one go: it may take hidden objects, which a slow stream would keep.
        """
        if not self._takes_any_order and size > 2 * self._part_bytes:
            self._upload = self._store.begin_unordered(self.publication.put)
            self._takes_any_order = self._upload is not None

    def follow(self, old: FileStat, size: int) -> bool:
        """Starts with the object's present bytes, if the store can keep them. `size` more are to come."""
        if begun := self._store.begin_after(self.publication.put, old, -(-size // self._part_bytes)):
            self._upload, receipts = begun
            self._receipts, self._part_count, self._sent_bytes = dict(enumerate(receipts, 1)), len(receipts), old.length
        return bool(begun)

    def hold_start(self, size: int) -> bool:
        """Keeps the first part back until `finish`, so that `rewrite` can change it."""
        self._hold_first = self._takes_any_order and size <= self._part_bytes
        return self._hold_first

    def rewrite(self, offset: int, data: memoryview) -> None:
        """Changes bytes of the first part, which `hold_start` has kept back."""
        (self._first or self._pending).copies.getbuffer()[offset : offset + len(data)] = data

    def write(self, data: memoryview) -> None:
        """Takes all of `data`, sending parts as they fill."""
        while data:
            data = data[self.write_some(data) :]

    def write_some(self, data: memoryview, is_lent: bool = False) -> int:
        """Takes as much of `data` as fits in one part, and gives the count.

        What `is_lent` is sent from where it lies, and must stay as it is until the end of the upload.
        """
        if data and len(self._pending) == self._part_bytes:
            was_copied = self._pending.copies.tell() > self._part_bytes // 2
            self._send_pending()
            if was_copied:  # growing a buffer would fragment the heap, and new memory costs as much as the copy into it
                self._pending = _Pending(self._spare.pop() if self._spare else bytes(self._part_bytes))
        room = self._part_bytes - len(self._pending)
        fitting = data if len(data) <= room else data[:room]
        return self._pending.lend(fitting) if is_lent else self._pending.copies.write(fitting)

    def _send_pending(self) -> None:
        if self._hold_first and not self._part_count:
            self._first = self._pending
        else:
            self._send(self._part_count + 1, self._sent_bytes, self._pending)
        self._sent_bytes += len(self._pending)
        self._part_count += 1
        self._pending = _Pending()
        # R2 takes only equal parts, so they grow only when the numbers are about to run out.
        if self._part_count >= _MOST_PARTS and self._part_count % _PARTS_PER_DOUBLING == 0 and not self._size_is_known:
            self._part_bytes *= 2

    def _send(self, number: int, offset: int, data: _Pending) -> None:
        if self._upload is None:
            self._upload = self._store.run(self._store.begin_upload, self.publication.put)
        while not self._has_room():
            self._await_oldest()
        self._in_flight.append(self._start(number, offset, data))

    def _has_room(self) -> bool:
        copied = sum(part.data.copies.tell() for part in self._in_flight)
        most = _PARTS_IN_FLIGHT if self._takes_any_order else 1
        return len(self._in_flight) < most and copied <= (_COPIED_PARTS_IN_FLIGHT - 1) * self._part_bytes

    def _start(self, number: int, offset: int, data: _Pending) -> _Part:
        store, put = self._store, self.publication.put
        receipt = store.start(store.put_part, put, self._upload, number, offset, data.content(), size=len(data))
        return _Part(number, offset, data, receipt)

    def _await_oldest(self) -> None:
        part = self._in_flight[0]
        if part.may_resend and part.receipt.exception():
            part = self._in_flight[0] = self._start(part.number, part.offset, part.data)
        try:
            parallel.wait_for(part.receipt)
            self._receipts[part.number] = part.receipt.result()
        except OpError:
            for each in self._in_flight:
                each.may_resend = True
            raise
        copied = self._in_flight.popleft().data.copied()
        if len(copied) > self._part_bytes // 2:
            self._spare = [copied]  # a BytesIO changes bytes in place only if nobody else has them

    def finish(self) -> None:
        """Sends what is left, waits for every part, and makes the object appear."""
        self.is_sealed = True
        if not (self._part_count or self.must_have_parts):
            data = self._pending.joined()
            self.publication.send_repeatable(self._store.put, data, size=len(data))
            self.content = Content(self.publication.put.key, self.publication.answer, data)
            return
        if self._first is not None:
            self._send(1, 0, self._first)
            self._first = None
        if len(self._pending):
            self._send_pending()
        while self._in_flight:
            self._await_oldest()
        receipts, size = [receipt for _, receipt in sorted(self._receipts.items())], self._sent_bytes
        self._store.before_finish(self._upload)
        self.publication.send(self._store.finish_upload, self._upload, receipts, size, size=size)
        self._store.after_upload(self.publication.put, self._upload, is_finished=True)

    def cancel(self) -> None:
        """Drops the bytes, and asks the store once to discard the parts that it has."""
        self._pending, self._spare = _Pending(), []
        while self._in_flight:
            self._in_flight.pop().receipt.cancel()
        upload, self._upload = self._upload, None
        if upload is not None:
            with contextlib.suppress(OpError):  # unfinished parts are invisible
                self._store.run(self._store.cancel_upload, self.publication.put, upload, retry=False)
            self._store.after_upload(self.publication.put, upload, is_finished=False)
