"""Checks the formats that carry no checksum, by whether a file is as long as its own structure says."""

from __future__ import annotations

import io
import math
from typing import Literal

from .extents import GGUF_START, HDF5_START, Stream, require

# Where the size of an address is, and where the addresses begin, by the version of HDF5's superblock.
_SUPERBLOCKS = {0: (13, 24), 1: (13, 28), 2: (9, 12), 3: (9, 12)}

_GGUF_NUMBER_BYTES = {0: 1, 1: 1, 2: 2, 3: 2, 4: 4, 5: 4, 6: 4, 7: 1, 10: 8, 11: 8, 12: 8}
_GGUF_STRING = 8
_GGUF_PLAIN_BITS = {0: 32, 1: 16, 24: 8, 25: 16, 26: 32, 27: 64, 28: 64, 30: 16}

# By a msgpack value's first byte: how many bytes follow it; or the width of a count of bytes, and how many more follow.
_MSGPACK_FIXED = dict(zip(range(0xCA, 0xD9), (4, 8, 1, 2, 4, 8, 1, 2, 4, 8, 2, 3, 5, 9, 17), strict=True))
_MSGPACK_COUNTED = {
    0xC4: (1, 0),
    0xC5: (2, 0),
    0xC6: (4, 0),
    0xC7: (1, 1),
    0xC8: (2, 1),
    0xC9: (4, 1),
    0xD9: (1, 0),
    0xDA: (2, 0),
    0xDB: (4, 0),
}
_MSGPACK_CONTAINERS = {0xDC: (2, 1), 0xDD: (4, 1), 0xDE: (2, 2), 0xDF: (4, 2)}  # the count's width; values in an item


def _number(stream: Stream, width: int, order: Literal["little", "big"] = "little") -> int:
    require(len(data := stream.read(width)) == width, "it is cut short")
    return int.from_bytes(data, order)


def _require_length(size: int, needed: int) -> None:
    require(size >= needed, f"it has {size} bytes, and needs {needed}")


def check_hdf5(stream: Stream, size: int) -> None:
    """Checks that an HDF5 file is as long as its superblock says.

    The third address in the superblock is the file's end. A user's block of 512 bytes, 1024, ... may come first.
    """
    offset = 0
    while not (start := stream.read(16)).startswith(HDF5_START):
        offset = stream.seek(2 * offset or 512)
        require(offset < size, "it has no superblock of HDF5")
    width_at, addresses_at = _SUPERBLOCKS[start[8]]
    stream.seek(offset + addresses_at + 2 * start[width_at])
    _require_length(size, _number(stream, start[width_at]))


def check_gguf(stream: Stream, size: int) -> None:
    """Checks that a GGUF file is long enough for the tensors that it lists.

    A quantized tensor is taken to have at least a bit for each value.
    """
    require(stream.read(len(GGUF_START)) == GGUF_START, "it is no GGUF")
    if _number(stream, 4) not in (2, 3):  # or else it is big-endian, or has another layout
        return

    def skip(kind: int, count: int = 1) -> None:
        if kind in _GGUF_NUMBER_BYTES:
            stream.seek(count * _GGUF_NUMBER_BYTES[kind], io.SEEK_CUR)
            return
        for _ in range(count):
            if kind == _GGUF_STRING:
                stream.seek(min(_number(stream, 8), size), io.SEEK_CUR)
            else:
                skip(_number(stream, 4), _number(stream, 8))

    tensors, settings, end = _number(stream, 8), _number(stream, 8), 0
    for _ in range(settings):
        skip(_GGUF_STRING)
        skip(_number(stream, 4))
    for _ in range(tensors):
        skip(_GGUF_STRING)
        values = math.prod(_number(stream, 8) for _ in range(min(_number(stream, 4), 64)))
        bits = values * _GGUF_PLAIN_BITS.get(_number(stream, 4), 1)
        end = max(end, _number(stream, 8) + bits // 8)
    _require_length(size, stream.tell() + end)


def check_msgpack(stream: Stream, size: int) -> None:
    """Checks that a file holds one whole msgpack value.

    Flax's file is one value. More may follow it in a file of another kind, such as a log.
    """
    require(_number(stream, 1) or size == 1, "it begins with zeros")
    stream.seek(0)
    values_left = 1
    while values_left:
        first, values_left = _number(stream, 1), values_left - 1
        if 0x80 <= first <= 0x9F:  # a short map, or a short array
            values_left += (first & 0x0F) * (2 if first < 0x90 else 1)
        elif first in _MSGPACK_CONTAINERS:
            width, each = _MSGPACK_CONTAINERS[first]
            values_left += each * _number(stream, width, "big")
        elif first in _MSGPACK_COUNTED:
            width, more = _MSGPACK_COUNTED[first]
            stream.seek(_number(stream, width, "big") + more, io.SEEK_CUR)
        else:
            is_short_text = 0xA0 <= first <= 0xBF
            stream.seek(first & 0x1F if is_short_text else _MSGPACK_FIXED.get(first, 0), io.SEEK_CUR)
    _require_length(size, stream.tell())
