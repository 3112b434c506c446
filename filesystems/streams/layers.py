"""Puts the standard library's buffers and text layer over our raw streams, or over a disk's own.

A file for reading gets those very classes. One that writes gets subclasses, whose `flush` reaches the store.
"""

from __future__ import annotations

import contextlib
import io
import os
from contextlib import AbstractContextManager
from typing import Any

from ..core.failures import described
from ..core.location import Location
from .raw import PositionedFile, RawFile
from .unclosed import SafelyClosed


class Layer(SafelyClosed):
    """A buffer or a text layer over a raw stream that writes."""

    def _watch_above(self, beneath: object, raw: Any, location: Location) -> None:
        self._raw, self._location = raw, location
        self._watch(beneath, is_remote=location.is_remote, is_staged=isinstance(raw, RawFile) and raw.is_staged)

    def _unpublished(self) -> AbstractContextManager[None]:
        return self._raw.unpublished() if isinstance(self._raw, RawFile) else contextlib.nullcontext()

    def close(self) -> None:
        try:
            with self._unpublished():  # the raw stream publishes as it closes, so an outage is waited out once
                super().close()
        finally:
            self._unwatch()

    def detach(self) -> Any:
        beneath = super().detach()  # type: ignore[misc]
        self._unwatch()
        return beneath


class _Buffer(Layer):
    def __init__(self, raw: Any, size: int, location: Location) -> None:
        super().__init__(raw, size)  # type: ignore[call-arg]
        self._size = size
        self._watch_above(raw, raw, location)

    def drain(self) -> None:
        """Hands what it holds to the raw stream, and publishes nothing."""
        super().flush()

    def flush(self) -> None:
        self.drain()
        self._raw.flush()

    def settle(self, last_round: bool) -> None:
        super().settle(last_round)
        if self._is_at_last_chance:  # with no room, it passes a later write on, to be refused and not just lost
            super().__init__(self._raw, 1)  # type: ignore[call-arg]

    def drop_parents_bytes(self) -> None:
        if isinstance(raw := self._raw, PositionedFile) and raw.readable():
            raw.resume_at(max(self.tell(), 0))  # type: ignore[attr-defined]
        # Only this empties a buffer, and it also renews a lock that one of the parent's threads may have held.
        super().__init__(raw, self._size)  # type: ignore[call-arg]


class _DiskBuffer(_Buffer):
    """Lies straight on the system's file, and gives a failed write our error.

    A raw stream in Python could be interrupted between a write and its `return`, and the buffer would write again.
    """

    _may_hold_writes = False

    def write(self, data: Any, /) -> int:
        self._may_hold_writes = True
        try:
            return super().write(data)  # type: ignore[misc, no-any-return]
        except OSError as error:
            raise described(error, "write", self._location) from error

    def flush(self) -> None:
        self._may_hold_writes = False
        try:
            self.drain()
        except BaseException as error:
            self._may_hold_writes = True
            if isinstance(error, OSError):
                raise described(error, "flush", self._location) from error
            raise

    def settle(self, last_round: bool) -> None:
        if self._may_hold_writes:  # or else a forked child's flush would only move the position that it shares
            super().settle(last_round)

    def drop_parents_bytes(self) -> None:
        if self._may_hold_writes:
            self._may_hold_writes = False
            super().drop_parents_bytes()


class BufferedWriter(_Buffer, io.BufferedWriter):
    """The buffer over a raw stream of ours that only writes."""


class BufferedRandom(_Buffer, io.BufferedRandom):
    """The buffer over a raw stream of ours that reads and writes."""


class DiskWriter(_DiskBuffer, io.BufferedWriter):
    """The buffer over a local file that only writes."""


class DiskRandom(_DiskBuffer, io.BufferedRandom):
    """The buffer over a local file that reads and writes."""


class TextIOWrapper(Layer, io.TextIOWrapper):
    """The text layer of a file that writes.

    Its base flushes whenever it looks at the position, which must not be an upload.
    """

    def __init__(self, buffer: Any, *options: Any) -> None:
        # Text that waited here would be lost if the buffer could not take it, though its `write` had succeeded.
        super().__init__(buffer, *options, write_through=True)  # type: ignore[misc]
        self._watch_above(buffer, buffer.raw, buffer._location)

    def tell(self) -> int:
        with self._unpublished():
            return super().tell()

    def seek(self, cookie: int, whence: int = os.SEEK_SET, /) -> int:
        with self._unpublished():
            return super().seek(cookie, whence)

    def truncate(self, size: int | None = None, /) -> int:
        with self._unpublished():
            return super().truncate(size)

    def settle(self, last_round: bool) -> None:
        """It holds nothing, and its buffer settles itself."""

    def drop_parents_bytes(self) -> None:
        """It holds none."""
