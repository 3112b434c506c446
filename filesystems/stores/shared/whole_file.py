"""Writes to a store that takes only whole files: each flush sends a local copy."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable
from typing import Any

from ...core.backend import Backend, FileStat, WriteMode, Writer
from ...errors import AbortedError


class WholeFileWriter(Writer):
    """Keeps a file's bytes in a temporary file, which each flush passes to `publish(path, content, overwrite)`."""

    def __init__(self, backend: Backend, path: str, mode: WriteMode, publish: Callable[[str, Any, bool], None]) -> None:
        self._backend = backend
        self._publish = publish
        self._path = path
        self._content = tempfile.SpooledTemporaryFile(1 << 24)  # noqa: SIM115
        self._changed = True
        self._overwrite = True
        if mode is WriteMode.APPEND:  # a driver's own append may overwrite
            with contextlib.suppress(FileNotFoundError), contextlib.closing(backend.open_reader(path)) as old:
                chunk = memoryview(bytearray(min(old.stat.length, old.request_bytes)))
                while count := old.read_into(self.start, chunk):
                    self.start += self._content.write(chunk[:count])
                self._changed = False
        # What a file that we add to may measure if nobody else has written it: a failed flush may yet have landed.
        self._own_lengths = {self.start} if mode is WriteMode.APPEND else None

    def write(self, data: memoryview) -> None:
        self._content.seek(0, 2)
        self._content.write(data)
        self._changed = True

    def only_over(self, seen: FileStat | None) -> None:
        self._overwrite = seen is not None

    def can_rewrite(self, size: int) -> bool:
        return True

    def write_at(self, offset: int, data: memoryview) -> None:
        self._content.seek(offset)
        self._content.write(data)

    def flush(self) -> None:
        if not self._changed:
            return
        length = self._content.seek(0, 2)
        if self._own_lengths is not None:
            with contextlib.suppress(FileNotFoundError):
                if self._backend.stat(self._path).length not in self._own_lengths:
                    raise AbortedError("another writer has changed the file, and this store cannot append to it")
            self._own_lengths.add(length)
        self._publish(self._path, self._content, self._overwrite)
        self._changed, self._overwrite = False, True
        self._own_lengths = {length}

    def close(self) -> None:
        with self._content:
            self.flush()

    def abort(self) -> None:
        self._content.close()
