"""Finds out what has become of a file, after a write that failed or a connection that dropped.

SFTP has no versions, no inode numbers and no ids for writes, so only the bytes can tell.
"""

from __future__ import annotations

import asyncio
import dataclasses
import hashlib
import time
from typing import Any, NamedTuple

import asyncssh

from ...errors import AbortedError

_SAMPLE_BYTES = 1 << 10
_FURTHEST_PUSHED = 1 << 20  # how far other appenders may have got between our look at the length and our write
_MOST_TO_SEARCH = 64 << 20
_MOST_TO_READ_AGAIN = 64 << 20
_WORTH_OF_A_REQUEST = 64 << 10  # in bytes
_SETTLED_SECONDS = 300  # the server's clock may be behind ours


def _unsure(cause: str) -> AbortedError:
    return AbortedError(f"a write failed or the connection dropped, and {cause}: look at the file, and open it anew")


async def _read(file: Any, offset: int, count: int) -> bytes:
    """Reads `count` bytes, or fewer only at the end of the file."""
    data = b""
    while len(data) < count and (more := await file.read(count - len(data), offset + len(data))):
        data += more
    return data


class Sample(NamedTuple):
    """Some bytes of a file, by which it is known again."""

    offset: int = 0
    data: bytes = b""

    async def is_in(self, file: Any, slack: int = 0) -> bool:
        """Whether the file has them at their offset, or up to `slack` bytes later."""
        return not self.data or self.data in await _read(file, self.offset, len(self.data) + slack)


class History:
    """What a reader has fetched, to tell its file from another of the same length and time.

    Times are in whole seconds, so a new file's replacement may have its time. All that was fetched must then be there
    again. Any later change to an older file moves its time, unless someone sets that back, and samples are enough.
    """

    def __init__(self, mtime_nsec: int) -> None:
        self._is_settled = 0 < mtime_nsec / 1e9 < time.time() - _SETTLED_SECONDS
        self._digests: dict[tuple[int, int], bytes] = {}  # by offset and count
        self._cost = 0
        self._samples: list[Sample] = []  # both ends of the first fetch, and of the last

    def note(self, offset: int, data: memoryview) -> None:
        """Remembers a fetch: by samples for an older file, and by its hash for a new one."""
        if self._is_settled:
            ends = 0, max(0, len(data) - _SAMPLE_BYTES)
            self._samples[2:] = [Sample(offset + at, bytes(data[at : at + _SAMPLE_BYTES])) for at in ends]
        elif (offset, len(data)) not in self._digests:
            self._cost += max(len(data), _WORTH_OF_A_REQUEST)
            if self._cost <= _MOST_TO_READ_AGAIN:
                self._digests[offset, len(data)] = hashlib.sha256(data).digest()

    async def is_of(self, file: Any) -> bool:
        """Whether the file still has what was fetched. False, too, if there is too much to compare."""

        async def has(offset: int, count: int, digest: bytes) -> bool:
            return hashlib.sha256(await _read(file, offset, count)).digest() == digest

        if self._cost > _MOST_TO_READ_AGAIN:
            return False
        checks = [has(*span, digest) for span, digest in self._digests.items()]
        return all(await asyncio.gather(*checks, *(sample.is_in(file) for sample in self._samples)))


@dataclasses.dataclass
class Unconfirmed:
    """A write that may have arrived in full, in part or not at all. It went in blocks, one request for each."""

    data: bytes
    block_bytes: int
    was_refused: bool = False  # as by a full disk, which alone leaves part of a block among other writers' bytes

    def count_in(self, added: bytes) -> int:
        """How much of it is at the start of what the file has gained. ABORTED if some of it may be anywhere else."""
        if self.data.startswith(added):
            return len(added)
        blocks = [self.data[at : at + self.block_bytes] for at in range(0, len(self.data), self.block_bytes)]
        count = 0
        while blocks and added.startswith(blocks[0], count):
            count += len(blocks.pop(0))
        may_be_torn = self.was_refused and blocks and added.startswith(blocks[0][:1], count)
        if may_be_torn or any(added.find(block, count) >= 0 for block in blocks):
            raise _unsure("its bytes cannot be told from another writer's")
        return count


@dataclasses.dataclass
class Progress:
    """What a writer knows of its file."""

    is_appending: bool  # others may add to the file
    follows_name: bool  # it may go on in another file of that name
    end: int = 0  # where the next write is to go, and where an unconfirmed one went
    unconfirmed: Unconfirmed | None = None
    _last_written: Sample = dataclasses.field(default_factory=Sample)
    _unclaimed: bytes = b""  # they have arrived, though their caller was told of a failure

    def confirm(self, data: bytes) -> None:
        """Notes that these bytes have arrived at `end`."""
        self.end, self.unconfirmed = self.end + len(data), None
        if data:
            before = b"" if self.is_appending else self._last_written.data  # between appends there may be others'
            last = (before + data[-_SAMPLE_BYTES:])[-_SAMPLE_BYTES:]
            self._last_written = Sample(self.end - len(last), last)

    def claim(self, data: bytes) -> int:
        """How much of the start of `data` has arrived already, if it repeats a write that failed."""
        count = min(len(data), len(self._unclaimed))
        is_repeat = data[:count] == self._unclaimed[:count]
        self._unclaimed = self._unclaimed[count:] if is_repeat else b""
        return count if is_repeat else 0

    async def is_in(self, file: Any, length: int) -> bool:
        """Whether a file of that length has the last write, which other appenders may have pushed along."""
        last = self._last_written
        slack = min(length - last.offset - len(last.data), _FURTHEST_PUSHED) if self.is_appending else 0
        return length >= self.end and await last.is_in(file, slack)

    async def catch_up(self, sftp: Any, path: str) -> None:
        """Reads what has arrived. ABORTED, with nothing changed, if that is unclear or it is no longer our file."""
        if self.follows_name and not self.unconfirmed:
            return  # whichever file has the name now, nothing can arrive twice
        try:
            file = await sftp.open(path, "rb")
        except asyncssh.SFTPNoSuchFile:
            raise _unsure("the file has been moved or removed") from None
        except asyncssh.SFTPPermissionDenied:
            raise _unsure("the file may not be read, to see what has arrived") from None
        async with file:
            length = (await file.stat()).size
            if not await self.is_in(file, length):
                raise _unsure("the file no longer has what was written before")
            if self.unconfirmed and length - self.end > _MOST_TO_SEARCH:
                raise _unsure("other writers have added too much to search")
            added = await _read(file, self.end, length - self.end) if self.unconfirmed else b""
        arrived = added[: self.unconfirmed.count_in(added)] if self.unconfirmed else b""
        has_others = self.end + len(arrived) < length
        if has_others and not self.is_appending:  # it may as well be a new file that begins like ours
            raise _unsure("the file has another writer's bytes")
        self.confirm(arrived)
        self._unclaimed = arrived or self._unclaimed
        self.end = length
