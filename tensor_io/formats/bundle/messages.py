"""Encodes and decodes what both of TensorFlow's formats use: names, shapes, slices and versions."""

from __future__ import annotations

from collections.abc import Sequence

from filesystems.errors import DataLossError, UnimplementedError
from filesystems.internal import Message, protobuf

from ...core import boxes
from ...core.boxes import Box, Cut, Shape
from ..shared import varints

_OUR_CONSUMER_VERSION = 1


def encode_name(name: str) -> bytes:
    """Gives a tensor's key in the table. Bytes that `decode_name` found not to be UTF-8 come back unchanged."""
    return name.encode("utf-8", "surrogateescape")


def decode_name(key: bytes) -> str:
    """Gives the tensor name for a key. Bytes that are not UTF-8 become surrogates."""
    return key.decode("utf-8", "surrogateescape")


def encode_names(names: Sequence[str]) -> list[bytes]:
    """Does `encode_name` for many names, faster if all are ASCII."""
    return list(map(str.encode if "".join(names).isascii() else encode_name, names))


def decode_names(keys: Sequence[bytes]) -> list[str]:
    """Does `decode_name` for many keys, faster if all are ASCII."""
    return list(map(bytes.decode if b"".join(keys).isascii() else decode_name, keys))


def encode_shape(shape: Shape) -> bytes:
    """Encodes a `TensorShapeProto`."""
    return b"".join(protobuf.bytes_field(2, protobuf.number_field(1, size)) for size in shape)


def decode_shape(message: Message) -> Shape:
    """Decodes a `TensorShapeProto`. Raises DATA_LOSS if its rank is unknown."""
    if message.number(3):
        raise DataLossError("its rank is unknown")
    return tuple(dimension.number(1) for dimension in message.messages(2))


def encode_cut(cut: Cut) -> bytes:
    """Encodes a `TensorSliceProto`."""
    extents = (b"" if n == -1 else protobuf.number_field(1, start) + b"\x10" + protobuf.varint(n) for start, n in cut)
    return b"".join(protobuf.bytes_field(1, extent) for extent in extents)


def decode_cut(message: Message, shape: Shape) -> tuple[Cut, Box]:
    """Decodes a `TensorSliceProto`, as a cut and as a box. Raises DATA_LOSS if it lies outside `shape`."""
    cut = tuple((extent.number(1), extent.number(2, -1)) for extent in message.messages(1))
    if (box := boxes.from_cut(cut, shape)) is None:
        raise DataLossError(f"a slice lies outside its shape {list(shape)}")
    return cut, box


def _sortable(value: int) -> bytes:
    """A signed number whose first bits give its length, so that byte order is numeric order."""
    if value < 0:
        return bytes(byte ^ 0xFF for byte in _sortable(~value))
    size = value.bit_length() // 7 + 1
    return (((1 << size) - 1) << (7 * size) | value).to_bytes(size)


def slice_key(name: bytes, cut: Cut) -> bytes:
    """Gives the table's key for one slice of a tensor, in TensorFlow's order-preserving code."""
    escaped = b"\0\xff".join(part.replace(b"\xff", b"\xff\0") for part in name.split(b"\0"))
    rank = bytes([1, len(cut)]) if cut else b"\0"
    return b"\0" + escaped + b"\0\1" + rank + b"".join(_sortable(start) + _sortable(length) for start, length in cut)


def check_version(version: Message) -> None:
    """Raises UNIMPLEMENTED if a `VersionDef` asks for a later reader, or refuses ours."""
    refused = version.all(3, protobuf.VARINT)
    for packed in version.all(3):
        refused = refused + varints.unpack(packed).tolist()
    if version.number(2) > _OUR_CONSUMER_VERSION or _OUR_CONSUMER_VERSION in refused:
        raise UnimplementedError("it was written in a later version of TensorFlow's format")
