"""Encodes and decodes many of protobuf's varints at once, with NumPy."""

from __future__ import annotations

from typing import Any

import numpy as np

from filesystems.errors import DataLossError
from filesystems.internal import protobuf

from ...core.dtypes import Array


def number_fields(field: int, values: Array) -> list[bytes]:
    """Does `protobuf.number_field` for many values, none negative, and a field number below 16."""
    values = values.astype(np.uint64)
    width = max(1, -(-int(values.max(initial=0)).bit_length() // 7))
    table = np.zeros((len(values), 1 + width), np.uint8)
    table[:, 0] = (values != 0) * (field << 3)
    for column in range(1, width + 1):
        rest = values >> np.uint64(7)
        table[:, column] = values & np.uint64(0x7F) | (rest != 0) * np.uint64(0x80)
        values = rest
    # A varint never ends in a zero byte, so NumPy's stripping of them leaves just the field.
    encoded: list[bytes] = table.view(f"S{1 + width}").ravel().tolist()
    return encoded


def read_at(data: Array, positions: Array, present: Array) -> tuple[Array, Array]:
    """Decodes a varint at each position that is `present`, and gives the values and the positions after them.

    The position after one of more than 9 bytes is -1.
    """
    values = np.zeros(len(positions), np.int64)
    going = present
    for shift in range(0, 63, 7):
        if not going.any():
            break
        byte = data.take(positions, mode="clip")
        values |= ((byte & 0x7F).astype(np.int64) * going) << shift
        positions = positions + going
        going = going & (byte >= 0x80)
    return values, np.where(going, -1, positions)


def read_packed(data: Any, count: int) -> tuple[Array, int]:
    """Decodes the first `count` varints of `data`, and gives them with the number of bytes that they take."""
    stream = np.frombuffer(data, np.uint8)[: count * protobuf.LONGEST_VARINT]
    ends = np.flatnonzero(stream < 0x80)[:count]
    if len(ends) < count:
        raise DataLossError(f"{len(ends)} numbers are stored where {count} belong")
    lengths = np.diff(ends, prepend=-1)
    if lengths.max(initial=0) > protobuf.LONGEST_VARINT:
        raise DataLossError("a number is too long")
    values = np.zeros(count, np.uint64)
    for back in range(lengths.max(initial=0)):
        longer = (stream[np.maximum(ends - back, 0)] & 0x7F) | values << np.uint64(7)
        values = np.where(back < lengths, longer, values)
    return values, int(lengths.sum())


def count_packed(data: bytes) -> int:
    """Counts the varints in a run of them."""
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) < 0x80))


def unpack(data: bytes) -> Array:
    """Decodes a whole run of varints."""
    return read_packed(data, count_packed(data))[0]
