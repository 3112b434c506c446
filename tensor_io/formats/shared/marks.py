"""Tracks what is known of the CRC within a checksummed run of bytes, which decides how little of it can be verified."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ...core.checksum import Crc
from . import blocks

_FINEST, _COARSEST = 1 << 12, 1 << 16
_USUAL_COUNT = 256


class Marks:
    """A mark is the CRC of a run from its start up to some position. The bytes between two marks can be verified.

    The run's two ends are marks from the start, and so are the ends of its blocks if their CRCs are stored. A read
    that has verified some bytes adds a mark for each `spacing` of them, so that the next read there fetches less.
    Positions count from the run's start. Threads may share it.
    """

    def __init__(self, size: int, whole_crc: int, crc: Crc, block_crcs: bytes) -> None:
        self.size = size
        self.spacing = min(max(1 << (size // _USUAL_COUNT).bit_length(), _FINEST), _COARSEST)
        count = self._number(size) + 1
        self._crcs, self._is_known = np.zeros(count, np.uint32), bytearray(count)
        self._set(0, 0)
        self._set(size, whole_crc)
        if stored := blocks.unpack(block_crcs):
            self._take_stored(stored, whole_crc, crc)

    def _take_stored(self, stored: Sequence[int], whole_crc: int, crc: Crc) -> None:
        """Block CRCs that do not join to the run's own are stale or damaged, and are passed over."""
        # A format that has no room for them all makes its blocks a multiple of the usual size.
        block_bytes = -(-self.size // (len(stored) * blocks.BLOCK_BYTES)) * blocks.BLOCK_BYTES
        if not block_bytes or len(stored) != -(-self.size // block_bytes):
            return
        *inner, last = blocks.running_crcs(crc, stored, self.size, block_bytes)
        if last == whole_crc:
            for number, running in enumerate(inner, 1):
                self._set(number * block_bytes, running)

    def _number(self, position: int) -> int:
        return -(-position // self.spacing)

    def _set(self, position: int, crc: int) -> None:
        self._crcs[self._number(position)] = crc
        self._is_known[self._number(position)] = True

    def around(self, start: int, stop: int) -> range:
        """Gives the range to read and verify: from the last mark up to `start`, to the first from `stop` on."""
        first = self._is_known.rindex(True, 0, start // self.spacing + 1)
        last = self._is_known.index(True, self._number(stop))
        return range(first * self.spacing, min(last * self.spacing, self.size))

    def crc_at(self, mark: int) -> int:
        """Gives the CRC of the run from its start up to a known mark."""
        return int(self._crcs[self._number(mark)])

    def add(self, mark: int, crcs: Sequence[int]) -> None:
        """Adds marks, given the CRC after each `spacing` from `mark` on. Those bytes must have been verified."""
        following = slice(self._number(mark) + 1, self._number(mark) + 1 + len(crcs))
        self._crcs[following] = crcs
        self._is_known[following] = b"\1" * len(crcs)
