"""Defines the raw `io` streams that write and can seek, over a draft."""

from __future__ import annotations

import operator
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from ..core.backend import as_bytes
from ..core.failures import described, reporting
from ..core.location import Location
from ..errors import FailedPreconditionError, InvalidArgumentError, UnavailableError, UnimplementedError
from . import log_handlers
from .drafts import AlreadySentError, Draft, Stream
from .raw import PositionedFile
from .unclosed import SafelyClosed

T = TypeVar("T")


class Duplex(SafelyClosed, PositionedFile):
    """Reads and writes a draft at one position. `flush` and `close` publish.

    Under a buffer a write may be short, so that the buffer knows what a failure has left it. Without one, `write`
    takes everything, since most callers never look at the count.
    """

    def __init__(self, location: Location, mode: str, draft: Draft, *, is_buffered: bool = True) -> None:
        super().__init__(location, mode)
        self._draft = draft
        self._is_buffered = is_buffered
        self._appends = "a" in mode
        self._position = draft.size if self._appends else 0
        self._is_parents = False
        self._repeated = b""  # what an interrupted write has added to the file
        self._busy = threading.RLock()  # a buffer's own lock does not cover publishing
        self._is_first_write = True
        self._watch_draft()

    def _watch_draft(self) -> None:
        self._watch(self._draft, is_remote=self.location.is_remote, is_staged=self.is_staged)

    def size(self) -> int:
        return self._draft.size

    def _with_draft(self, operation: str, step: Callable[[Draft], T]) -> T:
        """Runs a step on the draft. If that needs bytes which have been sent, it runs again on a local copy."""
        with self._busy, reporting(operation, self.location):
            try:
                log_handlers.writing.depth += 1
                return step(self._draft)
            except AlreadySentError:
                self._draft = self._editable()
                self._watch_draft()
                return step(self._draft)
            finally:
                log_handlers.writing.depth -= 1

    def _shield_log_handlers(self) -> None:
        if self.location.is_remote:
            log_handlers.shield()

    def _editable(self) -> Draft:
        """A draft in place of a Stream that has sent the bytes which are wanted."""
        assert isinstance(self._draft, Stream)
        if self._is_parents:
            raise FailedPreconditionError("a forked child can only add to the end of its parent's file")
        return self._draft.as_copy()

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = super().seek(offset, whence)
        if offset or whence != os.SEEK_CUR:  # a buffer makes that seek before each of its writes
            self._draft.expect_seeks()
        return position

    def readinto(self, buffer: Any) -> int:
        self._require("read", self._is_readable)
        view, start = as_bytes(buffer), self._position
        count = self._with_draft("read", lambda draft: draft.read_into(start, view))
        self._position = start + count  # with no call after it, at which Ctrl-C could strike
        return count

    def readall(self) -> bytes:
        self._require("read", self._is_readable)
        parts = []
        while part := self.read(max(self.size() - self._position, 1 << 16)):
            parts.append(part)
        return b"".join(parts)

    def write(self, data: Any) -> int:
        self._require("write", self._is_writable)
        if sys.is_finalizing() and self.location.is_remote:
            raise described(UnavailableError("Python is shutting down"), "write", self.location)
        if self._is_first_write:  # which on some stores is a request, and comes before the first flush
            self._is_first_write = False
            self._shield_log_handlers()
        view, start, size = as_bytes(data), self._position, self.size()
        try:
            with self._busy:
                done = self._write_some(view) if view else 0
                while done < len(view) and not self._is_buffered:
                    done += self._write_some(view[done:])
        except BaseException:
            # Ctrl-C can strike after the bytes have moved, and then a buffer offers them again.
            if self._is_buffered:
                self._position = start
                if self._appends or start == size:
                    self._repeated = bytes(view[: max(self.size() - size, 0)])
            raise
        return done

    def _write_some(self, view: memoryview) -> int:
        repeated, self._repeated = self._repeated, b""
        is_in_place = repeated and (self._appends or self._position + len(repeated) == self.size())
        if is_in_place and view[: len(repeated)] == repeated:
            count = len(repeated)
        else:
            count = self._with_draft("write", lambda draft: draft.write_some(self._position, view))
        self._position = self.size() if self._appends else self._position + count
        return count

    def truncate(self, size: int | None = None) -> int:
        self._require("truncate", self._is_writable)
        length = self._position if size is None else operator.index(size)
        if length < 0:
            raise described(InvalidArgumentError(f"the size {length} is negative"), "truncate", self.location)
        self._with_draft("truncate", lambda draft: draft.truncate(length))
        return length

    def flush(self) -> None:
        """Lets others see what was written."""
        self._require("flush")
        if threading.get_ident() not in self._unpublished_in:
            self._shield_log_handlers()
            self._with_draft("flush", lambda draft: draft.publish(durable=False))

    def sync(self) -> None:
        """Like `flush`, and what was written survives a power cut."""
        self._require("sync")
        self._with_draft("sync", lambda draft: draft.publish(durable=True))

    def close(self) -> None:
        """Publishes, and frees the file even if that fails."""
        if self.closed:
            return
        try:
            if not (sys.is_finalizing() and self._is_at_last_chance):  # it has been flushed, and its store is gone
                self._with_draft("close", lambda draft: draft.close())
        finally:
            self.abort()

    def abort(self) -> None:
        """Frees the file, and drops what has not been published."""
        self.closed = True
        self._unwatch()
        self._draft.abort()

    def drop_parents_bytes(self) -> None:
        self._busy, self._is_parents = threading.RLock(), True
        was_at_end = self._position == self.size()
        self._draft.drop_parents_bytes()
        if was_at_end:
            self._position = self.size()


class StagedDuplex(Duplex):
    """A file that shows only at `commit`. Closing it decides nothing, since a wrapper closes on an exception too."""

    is_staged = True
    _has_failed = False

    def _with_draft(self, operation: str, step: Callable[[Draft], T]) -> T:
        with self._busy:
            if self._has_failed:
                cause = FailedPreconditionError("an earlier write failed, so the file is incomplete")
                raise described(cause, operation, self.location)
            self._has_failed = True
            result = super()._with_draft(operation, step)
            self._has_failed = False
            return result

    def _editable(self) -> Draft:
        raise UnimplementedError(
            "those bytes have been uploaded, and the store cannot change them: open it with 'w+b' or 'w+', "
            "which works on a local copy"
        )

    def close(self) -> None:
        self.closed = True

    def commit(self) -> None:
        """Gives the file its name. In a forked child it does nothing."""
        if not self._is_parents:
            self._with_draft("commit", lambda draft: draft.close())

    def drop_parents_bytes(self) -> None:
        self._is_parents = self.closed = True
        self._draft.drop_parents_bytes()
