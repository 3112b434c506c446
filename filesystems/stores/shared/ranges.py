"""Reads a remote file by ranged requests, and checks that each answer has the range that was asked for."""

from __future__ import annotations

import bisect
import contextlib
import itertools
import re
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from ...core.backend import Reader
from ...errors import AbortedError, NotFoundError, OpError, OutOfRangeError, ReplacedError, UnavailableError

_PARTIAL_CONTENT = 206
_CONTENT_RANGE = re.compile(r"bytes (?P<first>[0-9]+)-(?P<last>[0-9]+)/(?P<length>[0-9]+|\*)", re.I)


def replaced_while_read() -> OpError:
    """Makes the error for a file that is no longer the version that was opened."""
    return ReplacedError("the file was replaced or removed while it was being read")


def more_than_asked() -> OpError:
    """Makes the error for a body that is longer than its range, as from a cache that ignores Range."""
    return UnavailableError("the server sent more than the range that was asked for")


@contextlib.contextmanager
def replaced_if_gone() -> Iterator[None]:
    """Reports a failed condition, a missing file or a range past the end as a file that was replaced while read."""
    try:
        yield
    except (AbortedError, NotFoundError, OutOfRangeError) as error:
        raise replaced_while_read() from error


class Scattered:
    """Consecutive buffers that count as one: the room for a range, or the bytes of a part."""

    def __init__(self, views: Sequence[memoryview]) -> None:
        self.views = list(views)
        self._starts = [0, *itertools.accumulate(map(len, self.views))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __bytes__(self) -> bytes:
        return b"".join(self.views)

    def __setitem__(self, span: slice, chunk: bytes) -> None:
        number, rest = bisect.bisect(self._starts, span.start) - 1, memoryview(chunk)
        skipped = span.start - self._starts[number]
        while rest:
            room = self.views[number][skipped:][: len(rest)]
            room[:], rest = rest[: len(room)], rest[len(room) :]
            number, skipped = number + 1, 0


Room: TypeAlias = memoryview | Scattered


def is_whole(status: int, content_range: str | None) -> bool:
    """Whether an answer has all of the file, as from a server that ignores Range."""
    if not content_range:
        return status != _PARTIAL_CONTENT
    sent = _CONTENT_RANGE.fullmatch(content_range)
    return bool(
        status != _PARTIAL_CONTENT and sent and (sent["first"], sent["length"]) == ("0", str(int(sent["last"]) + 1))
    )


def require_range(status: int, content_range: str | None, offset: int, count: int) -> None:
    """Refuses an answer unless it has `count` bytes from `offset`, or as many of them as the file has.

    It is UNAVAILABLE, and so tried again, since the usual cause is a cache on the way. An answer that names no range
    passes for one from the start, and the caller must check its length.
    """
    if sent := _CONTENT_RANGE.fullmatch(content_range or ""):
        end = offset + count if sent["length"] == "*" else min(offset + count, int(sent["length"]))
        is_as_asked = (int(sent["first"]), int(sent["last"]) + 1) == (offset, end)
    else:
        is_as_asked = offset == 0 and is_whole(status, content_range)
    if not is_as_asked:
        asked = f"bytes {offset}-{offset + count - 1}"
        raise UnavailableError(
            f"the server sent another range ({content_range or 'unnamed'}) than was asked for ({asked})"
        )


def views_of(room: Room) -> list[memoryview]:
    """Gives the buffers that make up `room`, in order."""
    return room.views if isinstance(room, Scattered) else [room]


async def fill(buffer: Room, chunks: Any) -> None:
    """Copies a response body into `buffer`, which it must fit exactly."""
    count = 0
    async for chunk in chunks:
        if count + len(chunk) > len(buffer):
            raise more_than_asked()
        buffer[count : count + len(chunk)] = chunk
        count += len(chunk)
    if count < len(buffer):
        raise ConnectionError(f"the response ended after {count} of {len(buffer)} bytes")


class RemoteReader(Reader):
    """A file whose length is known, read by ranged requests."""

    request_bytes = 16 << 20
    concurrency = 8
    skip_bytes = 1 << 16

    def read_into(self, offset: int, buffer: memoryview) -> int:
        count = max(0, min(len(buffer), self.stat.length - offset, 4 * self.request_bytes))
        if count:
            with replaced_if_gone():
                self.fetch(offset, buffer[:count])
        return count

    @abstractmethod
    def fetch(self, offset: int, buffer: memoryview) -> None:
        """Fills all of `buffer`, which is not empty and lies within the file."""
