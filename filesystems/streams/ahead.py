"""Reads ahead for a caller that makes small reads."""

from __future__ import annotations

import collections
import contextlib
import os
import threading

from .reading import RandomAccessFile

_FIRST_WINDOW = 1 << 16
_SHORT_HOP = 1 << 12
_BACKGROUND_WINDOW = 1 << 22
_BACKGROUND_FETCHES = 3


class _Fetch:
    """A window that a thread is reading. If that fails, the caller's own read will say why."""

    def __init__(self, file: RandomAccessFile, offset: int, room: bytearray) -> None:
        self.offset, self.end, self._pid = offset, offset + len(room), os.getpid()
        self._data: bytearray | None = None
        self._thread = threading.Thread(target=self._run, args=(file, room), name="tensorenv-read-ahead", daemon=True)
        self._thread.start()

    def _run(self, file: RandomAccessFile, room: bytearray) -> None:
        with contextlib.suppress(Exception):
            if file.read_into(self.offset, room) == len(room):
                self._data = room

    def result(self) -> bytearray | None:
        """Waits for the window, and gives its bytes; None if they could not all be read."""
        if self._pid == os.getpid():
            self._thread.join()
        return self._data


class ReadAhead:
    """Reads ahead only as far as reading in sequence has earned, so a seek and a small read fetch little.

    `in_background`, it fetches the next windows of a remote file while the caller works, and a large read in several
    requests at once. For one thread at a time.
    """

    def __init__(self, file: RandomAccessFile, *, in_background: bool = False) -> None:
        self._file = file
        self._in_background = in_background and file.location.is_remote
        self._widest = min(file.request_bytes, _BACKGROUND_WINDOW) if in_background else file.request_bytes
        self._held = bytearray()
        self._held_at = 0
        self._next_in_sequence = -_SHORT_HOP
        self._window = 0
        self._coming: collections.deque[_Fetch] = collections.deque()

    def read_into(self, offset: int, view: memoryview) -> int:
        """Fills `view` from an offset, and gives the count, which is short only at the end of the file."""
        done = self.read_some(offset, view)
        while 0 < done < len(view) and (count := self.read_some(offset + done, view[done:])):
            done += count
        return done

    def read_some(self, offset: int, view: memoryview) -> int:
        """Fills the start of `view`, from the window if it can, and gives the count."""
        if self._holds(offset) or self._refill(offset, len(view)):
            taken = memoryview(self._held)[offset - self._held_at :][: len(view)]
            view[: len(taken)] = taken
            count = len(taken)
        elif self._in_background:
            count = self._file.read_in_parts(offset, view)
        else:
            count = self._file.read_into(offset, view)
        self._next_in_sequence = offset + count
        return count

    def _holds(self, offset: int) -> bool:
        return 0 <= offset - self._held_at < len(self._held)

    def _refill(self, offset: int, wanted: int) -> bool:
        """Gets a window that begins at or holds `offset`. False if the caller had better read for itself."""
        fetch = self._coming.popleft() if self._coming else None
        used_up = self._held
        if fetch and fetch.offset <= offset < fetch.end and (data := fetch.result()):
            self._held, self._held_at = data, fetch.offset
        else:
            self._coming.clear()
            # A short hop counts too, as from one small member of a zip to the next.
            in_sequence = 0 <= offset - self._next_in_sequence < _SHORT_HOP
            self._window = min(max(4 * self._window, _FIRST_WINDOW), self._widest) if in_sequence else 0
            if self._window <= wanted:
                return False
            self._held, self._held_at = self._file.read(offset, self._window), offset
        if self._in_background and self._window == self._widest:
            self._fetch_more(used_up)
        return True

    def _fetch_more(self, spare: bytearray) -> None:
        """Starts fetching the next windows in the background.

        It fills `spare` again if it can, since new memory costs more than the bytes that come into it.
        """
        offset = self._coming[-1].end if self._coming else self._held_at + len(self._held)
        with contextlib.suppress(RuntimeError):  # no thread can start once Python is exiting
            while len(self._coming) < _BACKGROUND_FETCHES and offset < self._file.size:
                size = min(self._widest, self._file.size - offset)
                room, spare = spare if len(spare) == size else bytearray(size), bytearray()
                self._coming.append(_Fetch(self._file, offset, room))
                offset = self._coming[-1].end
