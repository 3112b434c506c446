"""Holds bytes that wait to be written, such as a log's for its next flush."""

from __future__ import annotations

import tempfile
from typing import IO

_MEMORY_BYTES = 16 << 20


class Spool:
    """A buffer whose first 16 MiB stay in memory, and whose rest goes to a temporary file.

    Unlike tempfile's own, it loses no bytes when the disk is full.
    """

    def __init__(self) -> None:
        self.size = 0
        self._start = bytearray()
        self._rest: IO[bytes] | None = None

    def write_some(self, data: memoryview) -> int:
        """Appends the start of `data`, and gives the count."""
        return self.write_some_at(self.size, data)

    def write_some_at(self, offset: int, data: memoryview) -> int:
        """Writes the start of `data`, and gives the count. A gap before `offset` reads as zeros."""
        if offset > self.size:
            self.truncate(offset)
        if offset < _MEMORY_BYTES:
            count = min(len(data), _MEMORY_BYTES - offset)
            if offset == len(self._start):
                self._start += data[:count]
            else:
                self._start[offset : offset + count] = data[:count]
        else:
            rest = self._on_disk()
            rest.seek(offset - _MEMORY_BYTES)
            count = rest.write(data)
        self.size = max(self.size, offset + count)
        return count

    def truncate(self, size: int) -> None:
        """Cuts it, or extends it with zeros."""
        if size > _MEMORY_BYTES or self._rest is not None:
            self._on_disk().truncate(max(size - _MEMORY_BYTES, 0))
        del self._start[size:]
        self._start += bytes(min(size, _MEMORY_BYTES) - len(self._start))
        self.size = size

    def _on_disk(self) -> IO[bytes]:
        self._rest = self._rest or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        return self._rest

    def add(self, data: memoryview) -> range:
        """Appends all of `data`, and gives the range at which it lies."""
        start = self.size
        while data:
            data = data[self.write_some(data) :]
        return range(start, self.size)

    def read(self, start: int, stop: int) -> bytes:
        """Gives the bytes from `start` up to `stop`, or up to its end."""
        stop = min(stop, self.size)  # an interrupted write may have left more
        data = bytes(self._start[start:stop])
        if self._rest is not None and stop > _MEMORY_BYTES:
            self._rest.seek(max(start - _MEMORY_BYTES, 0))
            data += self._rest.read(stop - start - len(data))
        return data

    def clear(self) -> None:
        """Empties it, and frees its memory and its file."""
        if self._rest is not None:
            self._rest.close()
        self.size, self._start, self._rest = 0, bytearray(), None
