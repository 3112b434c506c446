"""Buffers a part of a file, for parsers that make many small reads and hop over the tensors between them."""

from __future__ import annotations

import os
import struct
from typing import Any

from filesystems.errors import DataLossError
from filesystems.internal import RandomAccessFile, as_bytes

from ...core import limits

_FIRST_WINDOW, _LARGEST_WINDOW = 1 << 12, 1 << 22
_SHORT_HOP = 1 << 14


class Region:
    """A read-only file object. Its window grows while the reading is dense, and shrinks again after a long hop.

    A short hop back counts as dense too, since a parser may find where a field ends before it reads the field.
    """

    def __init__(self, file: RandomAccessFile, start: int = 0, size: int | None = None) -> None:
        self.file, self.start = file, start
        self.size = file.size - start if size is None else size
        if start < 0 or self.size < 0 or start + self.size > file.size:
            raise DataLossError(f"the file is truncated to {file.size} bytes, and needs {start + self.size}")
        self.position = 0  # from `start`
        self._window, self._window_at, self._window_size = b"", 0, _FIRST_WINDOW // 2

    @property
    def left(self) -> int:
        """How many bytes follow the position."""
        return max(0, self.size - self.position)

    def read(self, size: int = -1) -> bytes:
        """Reads `size` bytes, or all that are left if that is negative. The result is short only at the end."""
        at = self.position - self._window_at
        if at < 0 or size < 0 or at + size > len(self._window):
            size = self.left if size < 0 else min(size, self.left)
            if size and (at < 0 or at + size > len(self._window)):
                self._move_window(size, is_near=-_SHORT_HOP <= at <= len(self._window) + _SHORT_HOP)
                at = 0
        self.position += size
        return self._window[at : at + size]

    def _move_window(self, needed: int, is_near: bool) -> None:
        if needed > limits.INDEX_BYTES:
            raise limits.LimitError(f"a field of {needed} bytes is above the limit of {limits.INDEX_BYTES}")
        self._window_size = min(2 * self._window_size, _LARGEST_WINDOW) if is_near else _FIRST_WINDOW
        size = min(max(needed, self._window_size), self.left)
        kept = self._window[self.position - self._window_at :] if self.position >= self._window_at else b""
        fetched = self.file.read(self.start + self.position + len(kept), size - len(kept))
        self._window, self._window_at = kept + fetched, self.position
        if len(self._window) < size:
            raise DataLossError("the file was truncated while it was being read")

    def skip(self, size: int) -> int:
        """Moves past `size` bytes, and gives their offset in the whole file. Raises DATA_LOSS if fewer are left."""
        if not 0 <= size <= self.size - self.position:
            raise DataLossError(f"it is truncated or malformed at byte {self.start + self.position}")
        self.position += size
        return self.start + self.position - size

    def take(self, size: int) -> bytes:
        """Reads exactly `size` bytes. Raises DATA_LOSS if fewer are left."""
        self.position = self.skip(size) - self.start
        return self.read(size)

    def number(self, layout: str) -> Any:
        """Reads the one value of a `struct` format."""
        return struct.unpack(layout, self.take(struct.calcsize(layout)))[0]

    def readline(self) -> bytes:
        parts = []
        while part := self.read(256):
            line, newline, rest = part.partition(b"\n")
            parts.append(line + newline)
            if newline:
                self.position -= len(rest)
                break
        return b"".join(parts)

    def readinto(self, buffer: Any) -> int:
        view = as_bytes(buffer)
        data = self.read(len(view))
        view[: len(data)] = data
        return len(data)

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self.position, os.SEEK_END: self.size}[whence]
        if position < 0:
            raise DataLossError("it points to before its own start")
        self.position = position
        return position

    def tell(self) -> int:
        return self.position

    def seekable(self) -> bool:
        return True
