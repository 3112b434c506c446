"""Tells whether two files hold the same bytes. Times and sizes never prove that, so it reads both, and remembers."""

from __future__ import annotations

import contextlib
import json
import os
import threading
import zlib
from collections.abc import Container, Iterator

from ...core.backend import Buffer, WriteMode
from ...core.location import Location
from ...core.logs import logger
from ...errors import OpError
from ...streams.reading import RandomAccessFile, read_bytes
from ...streams.writing import StagedFile, WritableFile
from .. import basic
from ..trees import walking
from ..urls.registry import digest_of
from ..urls.user_cache import user_cache
from .versions import FileVersion

_log = logger(__name__)
_MOST_MEMOS = 1000


def _spans(size: int, step: int) -> Iterator[tuple[int, int]]:
    return ((offset, min(step, size - offset)) for offset in range(0, size, step))


def have_same_bytes(one: RandomAccessFile, other: RandomAccessFile) -> bool:
    """Whether two open files are equal. It reads them up to the first difference."""
    spans = _spans(one.size, max(one.request_bytes, other.request_bytes))
    return one.size == other.size and all(one.read(*span) == other.read(*span) for span in spans)


class Fingerprint:
    """The length and checksum of the bytes that a copy has taken. An unfinished upload cannot be read back."""

    def __init__(self) -> None:
        self.length = self._checksum = 0

    def add(self, chunk: Buffer) -> None:
        """Takes in the next bytes."""
        self.length += memoryview(chunk).nbytes
        self._checksum = zlib.crc32(chunk, self._checksum)

    def is_start_of(self, location: Location) -> bool:
        """Whether the file has these bytes, and perhaps more after them."""
        start = Fingerprint()
        with RandomAccessFile(location) as file:
            for span in _spans(min(self.length, file.size), file.request_bytes):
                start.add(file.read(*span))
        return (start.length, start._checksum) == (self.length, self._checksum)


class Memo:
    """Remembers which files of two directories were equal, and under which stamps, so that a sync need not read them.

    It is a file of JSON lines in the user's cache. Losing it costs reads.
    """

    def __init__(self, source: Location, target: Location) -> None:
        digests = [digest_of(source), digest_of(target)]
        self._is_reversed = digests != sorted(digests)  # one memo serves both directions
        self._location = user_cache("sync").child("-".join(sorted(digests)))
        self._source = digests[0]
        self._equal: dict[str, list[str | None]] = {}  # the two proofs of each file, in the order of the digests
        self._origins: dict[str, str] = {}  # the directory of whose file each is a mere copy, if any
        self._log: WritableFile | None = None
        self._can_write = True
        self._writing = threading.Lock()
        with contextlib.suppress(OpError):
            for line in read_bytes(self._location).splitlines():
                with contextlib.suppress(ValueError, TypeError):  # a kill may have cut a line
                    name, one, other, origin = json.loads(line)
                    self._equal[name], self._origins[name] = [one, other], origin

    def _proofs(self, source: FileVersion, target: FileVersion) -> list[str | None]:
        return [target.proof, source.proof] if self._is_reversed else [source.proof, target.proof]

    def proves_equal(self, name: str, source: FileVersion, target: FileVersion | None) -> bool:
        """Whether these very versions of a file have been noted as equal."""
        return target is not None and self._equal.get(name) == self._proofs(source, target)

    def has_mirrored(self, name: str, target: FileVersion) -> bool:
        """Whether this version of the target's file came from the source, whatever the source has now."""
        target_side = 0 if self._is_reversed else 1
        return self._origins.get(name) == self._source and self._equal[name][target_side] == target.proof

    def _line(self, name: str) -> bytes:
        return json.dumps([name, *self._equal[name], self._origins[name]]).encode() + b"\n"

    def note_equal(self, name: str, source: FileVersion, target: FileVersion | None, is_mirror: bool | None) -> None:
        """Notes that two versions are equal, and writes that at once, so that a killed sync need not read them again.

        `is_mirror` is what `has_mirrored` is to say from now on. None, for a file that was not copied, leaves that.
        """
        if not (target and source.proof and target.proof):
            return
        with self._writing:
            self._equal[name] = self._proofs(source, target)
            if is_mirror is not None or name not in self._origins:
                self._origins[name] = self._source if is_mirror else ""
            try:
                if self._can_write:
                    if self._log is None:
                        os.makedirs(self._location.parent.path, 0o700, exist_ok=True)
                        self._log = WritableFile(self._location, WriteMode.APPEND)
                    self._log.append(self._line(name))
            except OSError as error:
                self._can_write = False
                _log.info("the next sync will compare by content, since this one can keep no notes: %s", error)

    def close(self, names: Container[str]) -> None:
        """Rewrites the memo with one line for each of `names`, and deletes the oldest memos if there are too many."""
        if self._log is None:
            return
        with contextlib.suppress(OpError):
            self._log.close()
            with StagedFile(self._location, durable=False) as file:
                file.append(b"".join(self._line(name) for name in self._equal if name in names))
            directory = self._location.parent
            listing = basic.list_dir(directory)
            if len(listing.files) > _MOST_MEMOS:
                memos = walking.with_stats(directory, listing)
                for name in sorted(memos, key=lambda name: memos[name].mtime_nsec)[: -_MOST_MEMOS // 2]:
                    basic.discard(directory.child(name))
