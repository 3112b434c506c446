"""Encodes and decodes as much of protobuf's wire format as TensorFlow's few checkpoint messages need."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from filesystems.errors import DataLossError

from ...core.dtypes import Array

VARINT, FIXED64, BYTES, FIXED32 = 0, 1, 2, 5
_LONGEST_VARINT = 10


def varint(value: int) -> bytes:
    """Encodes an integer as a varint. A negative one takes its 64-bit two's complement."""
    value &= (1 << 64) - 1
    out = bytearray()
    while value > 0x7F:
        out.append(value & 0x7F | 0x80)
        value >>= 7
    out.append(value)
    return bytes(out)


def number_field(field: int, value: int) -> bytes:
    """Encodes a varint field. Zero, which is protobuf's default, takes no bytes."""
    return varint(field << 3) + varint(value) if value else b""


def bytes_field(field: int, value: bytes) -> bytes:
    """Encodes a length-delimited field: bytes, text or a message."""
    return varint(field << 3 | BYTES) + varint(len(value)) + value


def number_fields(field: int, values: Array) -> list[bytes]:
    """Does `number_field` for many values, none negative, and a field number below 16."""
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


def read_varint(data: Any, at: int) -> tuple[int, int]:
    """Decodes the varint at `at`, and gives it with the position after it."""
    value = 0
    for count, byte in enumerate(data[at : at + _LONGEST_VARINT]):
        value |= (byte & 0x7F) << (7 * count)
        if byte < 0x80:
            return value & ((1 << 64) - 1), at + count + 1
    raise DataLossError("a number is cut short or too long")


def read_varints_at(data: Array, positions: Array, present: Array) -> tuple[Array, Array]:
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
    stream = np.frombuffer(data, np.uint8)[: count * _LONGEST_VARINT]
    ends = np.flatnonzero(stream < 0x80)[:count]
    if len(ends) < count:
        raise DataLossError(f"{len(ends)} numbers are stored where {count} belong")
    lengths = np.diff(ends, prepend=-1)
    if lengths.max(initial=0) > _LONGEST_VARINT:
        raise DataLossError("a number is too long")
    values = np.zeros(count, np.uint64)
    for back in range(lengths.max(initial=0)):
        longer = (stream[np.maximum(ends - back, 0)] & 0x7F) | values << np.uint64(7)
        values = np.where(back < lengths, longer, values)
    return values, int(lengths.sum())


def _fields(data: Any) -> Iterator[tuple[int, Any]]:
    at = 0
    while at < len(data):
        tag, at = read_varint(data, at)
        if tag & 7 == VARINT:
            value, at = read_varint(data, at)
            yield tag, value - (value >> 63 << 64)
            continue
        if tag & 7 not in (BYTES, FIXED32, FIXED64) or tag < 8:
            raise DataLossError("a message is malformed")
        size, at = read_varint(data, at) if tag & 7 == BYTES else (4 if tag & 7 == FIXED32 else 8, at)
        if at + size > len(data):
            raise DataLossError("a message is cut short")
        yield tag, data[at : at + size]
        at += size


class Message:
    """A parsed message. A field of another wire type than the one asked for is passed over, as protobuf does."""

    __slots__ = ("_values",)

    def __init__(self, data: Any) -> None:
        self._values: dict[int, list[Any]] = {}
        for tag, value in _fields(data):
            self._values.setdefault(tag, []).append(value)

    def all(self, field: int, kind: int = BYTES) -> list[Any]:
        """Gives every value of a field that has this wire type."""
        return self._values.get(field << 3 | kind, [])

    def number(self, field: int, default: int = 0) -> int:
        """Gives the last value of a varint field, or `default`."""
        return int((self.all(field, VARINT) or [default])[-1])

    def data(self, field: int, kind: int = BYTES) -> Any:
        """Gives the bytes of a field's last value; empty if it is absent."""
        return (self.all(field, kind) or [b""])[-1]

    def message(self, field: int) -> Message:
        """Parses a field's last value as a message, which is empty if the field is absent."""
        return Message(self.data(field))

    def messages(self, field: int) -> list[Message]:
        """Parses each value of a repeated field as a message."""
        return [Message(value) for value in self.all(field)]
