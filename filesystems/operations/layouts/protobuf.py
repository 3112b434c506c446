"""Reads and writes as much of protobuf's wire format as finding shards takes."""

from __future__ import annotations

import io
from collections.abc import Iterator

from .extents import Stream, require

_VARINT, _FIXED64, _BYTES, _FIXED32 = 0, 1, 2, 5


def varint(value: int) -> bytes:
    """Encodes a number as a varint."""
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + varint(value >> 7)


def read_varint(stream: Stream) -> int:
    """Reads the varint at the stream's position."""
    value = 0
    for shift in range(0, 70, 7):
        [byte] = stream.read(1)
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("a number is too long")


def fields(stream: Stream, start: int, stop: int) -> Iterator[tuple[int, int | range]]:
    """Yields the tag number of each field of a message, with its value or the range of its bytes.

    The caller may seek in between.
    """
    while start < stop:
        stream.seek(start)
        field, kind = divmod(read_varint(stream), 8)
        require(field and kind in (_VARINT, _FIXED64, _BYTES, _FIXED32), "its protobuf is malformed")
        value: int | range
        if kind == _BYTES:
            size = read_varint(stream)
            value = range(stream.tell(), stream.tell() + size)
            start = value.stop
        else:
            is_fixed32 = kind == _FIXED32
            value = (
                read_varint(stream)
                if kind == _VARINT
                else int.from_bytes(stream.read(4 if is_fixed32 else 8), "little")
            )
            start = stream.tell()
        require(start <= stop, "its protobuf is cut short")
        yield field, value


def read_span(stream: Stream, span: int | range) -> bytes:
    """Reads the bytes of a field, given the range that `fields` has yielded."""
    if not isinstance(span, range):
        raise TypeError("a number stands where bytes belong")
    stream.seek(span.start)
    return stream.read(len(span))


def numbers_in(message: bytes) -> dict[int, int]:
    """The last value of each field that is a number. A field of bytes counts as 0."""
    found = fields(io.BytesIO(message), 0, len(message))
    return {field: value if isinstance(value, int) else 0 for field, value in found}
