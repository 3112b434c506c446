"""Reads and rewrites the index of a TensorFlow bundle.

The index is a sorted table of a header, and an entry for each tensor. See docs/formats.md.
"""

from __future__ import annotations

import functools
import json
import math
import struct
from collections.abc import Iterator, Mapping
from typing import Any

from ...core.protobuf import FIXED32, FileBytes, Indexable, Message, number_field, read_varint, varint
from .extents import LARGEST_INDEX, Extent, Listed, Stream, crc32c, crc32c_of, read_all, require

MOST_SHARDS = 99_999
TABLE_END = bytes.fromhex("57fb808b247547db")
_FOOTER_BYTES = 48
_PLAIN = b"\0"  # a block that is not compressed
_COUNT, _BIG_ENDIAN, _STORED_COUNT = 1, 2, 2027  # of the header. The last is there if the first is a generation
_DTYPE, _SHAPE, _SHARD, _OFFSET, _SIZE, _CRC, _SLICES = range(1, 8)  # of an entry
_STRING, _VARIANT = 7, 21
_EXTRAS = 2026  # of the header
PATCH_VERSION = bytes.fromhex("1a05080110ea0f")  # in a patch's header, and so in its index's first `HEADER_START` bytes
HEADER_START = 32


def _masked(crc: int) -> int:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def _read_varints(data: Indexable, at: int, count: int) -> tuple[list[int], int]:
    """Decodes `count` varints in a row, and gives them with the position after the last."""
    values = []
    for _ in range(count):
        value, at = read_varint(data, at)
        values.append(value)
    return values, at


def _block(table: bytes, offset: int, size: int) -> Iterator[tuple[bytes, bytes]]:
    """The keys and values of one block of a table."""
    typed, stored_crc = table[offset : offset + size + 1], table[offset + size + 1 : offset + size + 5]
    require(_masked(crc32c(typed)).to_bytes(4, "little") == stored_crc, "a block's checksum does not match")
    block = typed[:-1]
    if typed[-1:] != _PLAIN:
        import cramjam

        require(read_varint(block, 0)[0] <= 32 * len(block), "a block claims more than snappy can hold")
        try:
            block = bytes(cramjam.snappy.decompress_raw(block))
        except cramjam.DecompressionError as error:
            raise ValueError(error) from error
    at, key = 0, b""
    end = len(block) - 4 - 4 * int.from_bytes(block[-4:], "little")  # the restart points and their count follow
    while at < end:
        (shared, fresh, length), at = _read_varints(block, at, 3)
        key = key[:shared] + block[at : at + fresh]
        at += fresh + length
        yield key, block[at - length : at]


def _entries(table: bytes) -> list[tuple[bytes, bytes]]:
    """Gives the keys and values of a whole table, the header first."""
    require(table.endswith(TABLE_END), "its footer is missing")
    footer, _ = _read_varints(table[-_FOOTER_BYTES:], 0, 4)  # where the empty metaindex is, and the list of blocks
    entries, expanded = [], 0
    for _, handle in _block(table, *footer[2:]):
        for key, value in _block(table, *_read_varints(handle, 0, 2)[0]):
            entries.append((key, value))
            expanded += len(key) + len(value)
            require(expanded <= LARGEST_INDEX, "it is too large for an index")
    require(entries and not entries[0][0], "it has no header")
    return entries


def _stored_crc(entry: Message) -> int:
    return int.from_bytes(entry.data(_CRC, FIXED32), "little")


def _check_raw(crc: int, stream: Stream, size: int) -> None:
    require(_masked(crc32c_of(stream, size)) == crc, "a tensor's checksum does not match")


def _check_strings(entry: Message, stream: Stream, size: int) -> None:
    """Checks the checksum of a tensor of strings.

    The lengths come first as varints, but the checksum takes them as 32-bit numbers.
    """
    stop = stream.tell() + size
    shape = [axis.number(1) for axis in entry.message(_SHAPE).messages(2)]
    require(min(shape, default=0) >= 0, "a tensor's shape is negative")
    lengths, _ = _read_varints(FileBytes(stream), stream.tell(), min(math.prod(shape), size))
    crc = crc32c(b"".join(length.to_bytes(8 if length >> 32 else 4, "little") for length in lengths))
    crc = crc32c_of(stream, stop - stream.tell(), crc)
    require(_masked(crc) == _stored_crc(entry), "a tensor's checksum does not match")


def shard_names(index: str, count: int, stored: int | None = None) -> list[str]:
    """Gives the names of an index's shards: the first `stored` of the `count` names, or all."""
    numbers = range(min(stored or count, count))
    return [f"{index.removesuffix('.index')}.data-{number:05d}-of-{count:05d}" for number in numbers]


def listed(stream: Stream, name: str) -> Listed:
    """Gives the shards that an index lists, with the extent of each tensor in them.

    Only the shards that hold a tensor need exist: the count in their names may be a generation.
    """
    (_, header), *entries = _entries(read_all(stream))
    settings = Message(header)
    count, stored_count = settings.number(_COUNT), settings.number(_STORED_COUNT)
    require(0 < count <= MOST_SHARDS and stored_count >= 0, "its header has no count of shards")
    names = shard_names(name, count, stored_count)
    shards: Listed = {each: [] for each in names}
    for entry in (Message(value) for _, value in entries):
        if entry.all(_SLICES):  # each has an entry of its own
            continue
        dtype, shard, offset, size = map(entry.number, (_DTYPE, _SHARD, _OFFSET, _SIZE))
        require(min(shard, offset, size) >= 0, "a tensor's place is negative")
        check: functools.partial[None] | None = functools.partial(_check_raw, _stored_crc(entry))
        if dtype == _STRING and not settings.number(_BIG_ENDIAN):
            check = functools.partial(_check_strings, entry)
        elif dtype in (_STRING, _VARIANT):
            check = None
        shards[names[shard]].append(Extent(offset, size, check))
    return shards


def extras(stream: Stream) -> dict[str, Any]:
    """The JSON that tensorenv has added to the header."""
    text = Message(_entries(read_all(stream))[0][1]).data(_EXTRAS)
    return dict(json.loads(text)) if text else {}


def renamed(stream: Stream, new_names: Mapping[str, str]) -> bytes:
    """Gives the same index, for the count of shards that the new names have. Its table has one block of entries."""
    count = int(next(iter(new_names.values())).rpartition("-")[2])
    entries = _entries(read_all(stream))
    settings = Message(entries[0][1])
    stored_count = settings.number(_STORED_COUNT) or settings.number(_COUNT)
    appended = number_field(_COUNT, count) + number_field(_STORED_COUNT, stored_count)
    entries[0] = b"", entries[0][1] + appended  # of two values of a field, the last counts
    table = bytearray()

    def add_block(pairs: list[tuple[bytes, bytes]]) -> bytes:
        block, restarts = bytearray(), []
        for key, value in pairs:
            restarts.append(len(block))
            block += varint(0) + varint(len(key)) + varint(len(value)) + key + value
        restarts = restarts or [0]
        block += struct.pack(f"<{len(restarts) + 1}I", *restarts, len(restarts))
        handle, typed = varint(len(table)) + varint(len(block)), bytes(block) + _PLAIN
        table.extend(typed + _masked(crc32c(typed)).to_bytes(4, "little"))
        return handle

    data = add_block(entries)
    handles = add_block([]) + add_block([(entries[-1][0], data)])
    return bytes(table) + handles.ljust(_FOOTER_BYTES - len(TABLE_END), b"\0") + TABLE_END
