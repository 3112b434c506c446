"""Encodes and decodes protobuf's wire format, for the few messages of TensorFlow and ONNX that tensorenv handles.

A message is a sequence of fields. Each starts with a *tag*, a varint that holds the field's number and its wire type.
`read_field` finds one field without reading its bytes, so it also serves to hop through a file of many gigabytes.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Protocol

from ..errors import DataLossError

VARINT, FIXED64, BYTES, FIXED32 = 0, 1, 2, 5  # the wire types, which are a tag's lowest three bits
FIXED_WIDTHS = {FIXED32: 4, FIXED64: 8}
LONGEST_VARINT = 10
_64_BITS = (1 << 64) - 1


def varint(value: int) -> bytes:
    """Encodes an integer as a varint. A negative one takes its 64-bit two's complement."""
    value &= _64_BITS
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


class Indexable(Protocol):
    """Gives the byte at an offset, as `bytes` and `FileBytes` do. It raises IndexError past its end."""

    def __getitem__(self, at: int, /) -> int: ...


class _Seekable(Protocol):
    def seek(self, offset: int, /) -> int: ...
    def read(self, size: int, /) -> bytes: ...


class FileBytes:
    """Lets the decoders below read a buffered file as they do bytes. Reading moves the file's position."""

    def __init__(self, file: _Seekable) -> None:
        self._file = file

    def __getitem__(self, at: int) -> int:
        self._file.seek(at)
        return self._file.read(1)[0]


def read_varint(data: Indexable, at: int) -> tuple[int, int]:
    """Decodes the varint at `at`, and gives it with the position after it."""
    try:
        if (value := data[at]) < 0x80:  # as most are
            return value, at + 1
        value &= 0x7F
        for count in range(1, LONGEST_VARINT):
            byte = data[at + count]
            value |= (byte & 0x7F) << (7 * count)
            if byte < 0x80:
                return value & _64_BITS, at + count + 1
    except IndexError:
        pass
    raise DataLossError("a number is cut short or too long")


def read_field(data: Indexable, at: int, end: int) -> tuple[int, int, int, int]:
    """Finds the field at `at`, in a message that ends at `end`. Raises DATA_LOSS if it is malformed.

    Gives its tag, where its value starts and stops, and a varint's value, which for any other wire type is 0.
    """
    tag, start = read_varint(data, at)
    wire_type, number = tag & 7, 0
    if tag >> 3 == 0 or wire_type not in (VARINT, BYTES, FIXED32, FIXED64):
        raise DataLossError(f"a protobuf message is malformed at byte {at}")
    if wire_type == VARINT:
        number, stop = read_varint(data, start)
    elif wire_type == BYTES:
        size, start = read_varint(data, start)
        stop = start + size
    else:
        stop = start + FIXED_WIDTHS[wire_type]
    if stop > end:
        raise DataLossError(f"a protobuf message is cut short at byte {at}")
    return tag, start, stop, number


def fields(data: Indexable, message: range) -> Iterator[tuple[int, int | range]]:
    """Yields the number of each field in these bytes, with a varint's value or the range of a length-delimited one.

    It passes over fields of a fixed width.
    """
    at = message.start
    while at < message.stop:
        tag, start, at, number = read_field(data, at, message.stop)
        if tag & 7 == VARINT:
            yield tag >> 3, number
        elif tag & 7 == BYTES:
            yield tag >> 3, range(start, at)


class Message:
    """A message that is in memory, parsed. As in protobuf, a field of an unexpected wire type is passed over."""

    __slots__ = ("_values",)

    def __init__(self, data: Any) -> None:
        self._values: dict[int, list[Any]] = {}  # by tag
        at, end = 0, len(data)
        while at < end:
            tag, start, at, number = read_field(data, at, end)
            signed = number - (number >> 63 << 64)
            self._values.setdefault(tag, []).append(signed if tag & 7 == VARINT else data[start:at])

    def all(self, field: int, wire_type: int = BYTES) -> list[Any]:
        """Gives every value of a field that has this wire type."""
        return self._values.get(field << 3 | wire_type, [])

    def number(self, field: int, default: int = 0) -> int:
        """Gives the last value of a varint field, or `default`."""
        return int((self.all(field, VARINT) or [default])[-1])

    def data(self, field: int, wire_type: int = BYTES) -> Any:
        """Gives the bytes of a field's last value; empty if it is absent."""
        return (self.all(field, wire_type) or [b""])[-1]

    def message(self, field: int) -> Message:
        """Parses a field's last value as a message, which is empty if the field is absent."""
        return Message(self.data(field))

    def messages(self, field: int) -> list[Message]:
        """Parses each value of a repeated field as a message."""
        return [Message(value) for value in self.all(field)]
