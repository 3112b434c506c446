"""Where bytes wait to be written, such as a log's for its next flush."""

from __future__ import annotations

import tempfile
from typing import IO

_MEMORY_BYTES = 16 << 20


class Spool:
    """The first bytes stay in memory. Unlike tempfile's own, it loses none of them when the disk is full."""

    def __init__(self) -> None:
        self.size = 0
        self._start = bytearray()
        self._rest: IO[bytes] | None = None

    def write_some(self, data: memoryview) -> int:
        if self.size < _MEMORY_BYTES:
            self._start += data[: _MEMORY_BYTES - self.size]
            count = len(self._start) - self.size
        else:
            self._rest = self._rest or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            self._rest.seek(self.size - _MEMORY_BYTES)
            count = self._rest.write(data)
        self.size += count
        return count

    def add(self, data: memoryview) -> range:
        """Gives where it lies."""
        start = self.size
        while data:
            data = data[self.write_some(data) :]
        return range(start, self.size)

    def read(self, start: int, stop: int) -> bytes:
        data = bytes(self._start[start:stop])
        if self._rest is not None and stop > _MEMORY_BYTES:
            self._rest.seek(max(start - _MEMORY_BYTES, 0))
            data += self._rest.read(stop - start - len(data))
        return data

    def clear(self) -> None:
        if self._rest is not None:
            self._rest.close()
        self.size, self._start, self._rest = 0, bytearray(), None
