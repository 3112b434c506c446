"""Reads a table, one block at a time."""

from __future__ import annotations

import bisect
import operator
from collections.abc import Callable
from typing import Any

from filesystems.errors import DataLossError
from filesystems.internal import protobuf

from ....core import limits
from .layout import FOOTER_BYTES, MAGIC, TRAILER_BYTES, decode_handle, unseal


def decode_block(block: bytes) -> tuple[list[bytes], list[bytes]]:
    """Gives a block's keys and values. Each key is stored without the prefix that it shares with the one before."""
    end = len(block) - 4 - 4 * int.from_bytes(block[-4:], "little")
    keys: list[bytes] = []
    values: list[bytes] = []
    key = b""
    at = expanded = 0
    while at < end:
        shared, fresh, size = block[at : at + 3]
        if shared | fresh | size < 0x80:
            at += 3
        else:
            shared, at = protobuf.read_varint(block, at)
            fresh, at = protobuf.read_varint(block, at)
            size, at = protobuf.read_varint(block, at)
            if (expanded := expanded + shared) > max(limits.SNAPPY_RATIO * len(block), 1 << 24):
                raise DataLossError("a block's keys expand beyond the limit")
        middle = at + fresh
        key = key[:shared] + block[at:middle]
        at = middle + size
        keys.append(key)
        values.append(block[middle:at])
    if at != end:
        raise DataLossError("a block's entries do not fit it")
    return keys, values


class Table:
    """A sorted table in a file. Opening it reads only the footer and the index of its blocks."""

    def __init__(self, read: Callable[[int, int], Any], size: int) -> None:
        """`read(offset, size)` gives bytes of the file."""
        self._read = read
        self._end = size - FOOTER_BYTES
        footer = bytes(read(self._end, FOOTER_BYTES)) if self._end >= 0 else b""
        if not footer.endswith(MAGIC):
            raise DataLossError("its footer is missing: it is truncated, or not a TensorFlow checkpoint")
        offset, length, _ = decode_handle(footer, decode_handle(footer)[2])
        self._separators, handles = decode_block(self._block(offset, length))
        self._handles = [decode_handle(handle)[:2] for handle in handles]
        reached = 0
        for offset, length in self._handles:
            if offset < reached:
                raise DataLossError("its blocks overlap")
            reached = offset + length + TRAILER_BYTES
        self._latest: tuple[int, dict[bytes, bytes]] = (-1, {})

    def _block(self, offset: int, length: int) -> bytes:
        if offset + length + TRAILER_BYTES > self._end:
            raise DataLossError("a block lies beyond the end of the file")
        return unseal(self._read(offset, length + TRAILER_BYTES))

    def items(self) -> tuple[list[bytes], list[bytes]]:
        """Reads the whole table, and gives its keys and its values as two lists."""
        keys: list[bytes] = []
        values: list[bytes] = []
        total = 0
        for handle in self._handles:
            block = self._block(*handle)
            more_keys, more_values = decode_block(block)
            if (total := total + len(block) + sum(map(len, more_keys))) > 2 * limits.INDEX_BYTES:
                raise DataLossError(f"it expands beyond the limit of {limits.INDEX_BYTES} bytes")
            keys += more_keys
            values += more_values
        if not all(map(operator.lt, keys, keys[1:])):
            raise DataLossError("its keys are repeated or out of order")
        return keys, values

    def get(self, key: bytes) -> bytes | None:
        """Gives a key's value, or None. It reads one block, and keeps that for the next call."""
        number = bisect.bisect_left(self._separators, key)
        if number == len(self._handles):
            return None
        latest = self._latest
        if latest[0] != number:
            self._latest = latest = (number, dict(zip(*decode_block(self._block(*self._handles[number])), strict=True)))
        return latest[1].get(key)
