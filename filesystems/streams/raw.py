"""Our files as unbuffered `io` streams, for the standard library's buffers to sit on."""

from __future__ import annotations

import io
import os
from typing import Any

from ..core.backend import as_bytes
from ..core.failures import described
from ..errors import InvalidArgumentError
from .ahead import ReadAhead
from .reading import RandomAccessFile
from .writing import WritableFile


class Source(io.RawIOBase):
    closed = False  # as in Sink

    def __init__(self, file: RandomAccessFile) -> None:
        self.file = file
        self._position = 0
        self._ahead = ReadAhead(file)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def size(self) -> int:
        return self.file.size

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (self.size() if whence == os.SEEK_END else self._position if whence == os.SEEK_CUR else 0)
        if position < 0:
            raise described(
                InvalidArgumentError(f"position {position} is before the start"), "seek", self.file.location
            )
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        count = self._ahead.read_some(self._position, as_bytes(buffer))
        self._position += count
        return count

    def readall(self) -> bytes:
        rest = self.file.read_rest(self._position)
        self._position += len(rest)
        return rest

    def close(self) -> None:
        self.closed = True
        self.file.close()


class Sink(io.RawIOBase):
    """Closing it leaves the file open: the owner decides between commit and abort."""

    closed = False  # a buffer asks before every write, and the inherited property is slow

    def __init__(self, file: WritableFile) -> None:
        self.file = file

    def close(self) -> None:
        self.closed = True

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.file.tell()

    def write(self, data: Any) -> int:
        return self.file.append_some(as_bytes(data))

    def for_forked_child(self) -> Sink:
        return Sink(self.file)
