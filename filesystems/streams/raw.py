"""Wraps our files as unbuffered `io` streams, for the standard library's buffers to sit on."""

from __future__ import annotations

import contextlib
import io
import operator
import os
import threading
from collections.abc import Iterator
from typing import Any

from ..core.backend import as_bytes
from ..core.failures import described
from ..core.location import Location
from ..errors import ClosedFileError, InvalidArgumentError, WrongModeError
from .ahead import ReadAhead
from .reading import RandomAccessFile
from .writing import WritableFile


class RawFile(io.RawIOBase):
    """What our raw streams share with `io.FileIO`: a name, a mode such as `rb+`, and its refusals."""

    closed = False  # a buffer asks before every write, and the inherited property is slow
    is_staged = False  # it shows only when it is committed

    def __init__(self, location: Location, mode: str) -> None:
        self.location = location
        self.name: str | bytes = str(location)
        self.mode = mode
        self._is_readable = "r" in mode or "+" in mode
        self._is_writable = "r" not in mode or "+" in mode
        self._unpublished_in: set[int] = set()

    def _require(self, operation: str, is_allowed: bool = True) -> None:
        if self.closed:
            raise described(ClosedFileError("I/O operation on closed file"), operation, self.location)
        if not is_allowed:
            raise self._wrong_mode(operation)

    def _wrong_mode(self, operation: str) -> OSError:
        return described(WrongModeError(f"the file was opened with mode {self.mode!r}"), operation, self.location)

    def readable(self) -> bool:
        self._require("read")
        return self._is_readable

    def writable(self) -> bool:
        self._require("write")
        return self._is_writable

    def seekable(self) -> bool:
        self._require("seek")
        return True

    def isatty(self) -> bool:
        self._require("ask")
        return False

    def flush(self) -> None:
        self._require("flush")

    def readinto(self, buffer: Any) -> int:
        self._require("read")
        raise self._wrong_mode("read")

    def write(self, data: Any) -> int:
        self._require("write")
        raise self._wrong_mode("write")

    @contextlib.contextmanager
    def unpublished(self) -> Iterator[None]:
        """Within this block, a `flush` by this thread uploads nothing."""
        if (thread := threading.get_ident()) in self._unpublished_in:
            yield
            return
        self._unpublished_in.add(thread)
        try:
            yield
        finally:
            self._unpublished_in.discard(thread)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} name={self.name!r} mode={self.mode!r}>"


class PositionedFile(RawFile):
    """A raw stream that keeps its own position, over a file that is read and written at offsets."""

    _position = 0

    def size(self) -> int:
        """Gives the file's length in bytes."""
        raise NotImplementedError

    def resume_at(self, position: int) -> None:
        """Moves it, without that counting as a seek of the caller's."""
        self._position = position

    def tell(self) -> int:
        self._require("tell")
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._require("seek")
        offset, whence = operator.index(offset), operator.index(whence)
        if whence not in (os.SEEK_SET, os.SEEK_CUR, os.SEEK_END):
            raise described(InvalidArgumentError(f"whence must be 0, 1 or 2, not {whence}"), "seek", self.location)
        position = offset + (self.size() if whence == os.SEEK_END else self._position if whence == os.SEEK_CUR else 0)
        if position < 0:
            raise described(InvalidArgumentError(f"position {position} is before the start"), "seek", self.location)
        self._position = position
        return position


class Source(PositionedFile):
    """Reads one version of a file, and fetches ahead once reading goes in sequence."""

    def __init__(self, file: RandomAccessFile) -> None:
        super().__init__(file.location, "rb")
        self.file = file
        self._ahead = ReadAhead(file)

    def size(self) -> int:
        return self.file.size

    def readinto(self, buffer: Any) -> int:
        self._require("read")
        count = self._ahead.read_into(self._position, as_bytes(buffer))
        self._position += count
        return count

    def readall(self) -> bytes:
        self._require("read")
        rest = self.file.read_rest(self._position)
        self._position += len(rest)
        return rest

    def close(self) -> None:
        self.closed = True
        self.file.close()


class Sink(io.RawIOBase):
    """A raw stream that appends to a file, and cannot seek.

    Closing it leaves the file open: the owner decides between commit and abort.
    """

    closed = False  # as in RawFile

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
