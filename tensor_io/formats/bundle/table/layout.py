"""Encodes and decodes a table's footer, and the trailer after each block."""

from __future__ import annotations

from typing import Any

from filesystems.errors import DataLossError
from filesystems.internal import protobuf

from ....core import limits
from ....core.checksum import crc32c, mask

MAGIC = bytes.fromhex("57fb808b247547db")
FOOTER_BYTES = 48
TRAILER_BYTES = 5
_PLAIN, _SNAPPY = 0, 1


def encode_handle(offset: int, size: int) -> bytes:
    """Encodes a handle, which says where a block is."""
    return protobuf.varint(offset) + protobuf.varint(size)


def decode_handle(data: Any, at: int = 0) -> tuple[int, int, int]:
    """Gives a block's offset and size, and where the handle ends."""
    offset, at = protobuf.read_varint(data, at)
    size, at = protobuf.read_varint(data, at)
    return offset, size, at


def encode_footer(metaindex: bytes, index: bytes) -> bytes:
    """Encodes the table's last bytes: the handles of its two index blocks, padding and the magic number."""
    return (metaindex + index).ljust(FOOTER_BYTES - len(MAGIC), b"\0") + MAGIC


def seal(block: bytes) -> bytes:
    """Adds the trailer to a block: a byte that says that it is not compressed, and a masked CRC."""
    typed = block + bytes([_PLAIN])
    return typed + int(mask(crc32c(typed))).to_bytes(4, "little")


def unseal(sealed: Any) -> bytes:
    """Verifies a block by its trailer, and gives its content, decompressed if need be."""
    view = memoryview(sealed)
    if len(view) < TRAILER_BYTES or mask(crc32c(view[:-4])) != int.from_bytes(view[-4:], "little"):
        raise DataLossError("a block's checksum does not match")
    stored, kind = view[:-TRAILER_BYTES], view[-TRAILER_BYTES]
    if kind == _PLAIN:
        return bytes(stored)
    if kind != _SNAPPY:
        raise DataLossError(f"a block has unknown compression {kind}")
    if (size := protobuf.read_varint(stored, 0)[0]) > limits.SNAPPY_RATIO * len(stored):
        raise DataLossError(f"a compressed block of {len(stored)} bytes claims to hold {size}")
    import cramjam

    try:
        return bytes(cramjam.snappy.decompress_raw(stored))
    except cramjam.DecompressionError as error:
        raise DataLossError(f"a block does not decompress: {error}") from error
