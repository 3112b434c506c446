"""Reads and rewrites the index of a TensorFlow bundle.

The index is a sorted table of a header, and an entry for each tensor. See docs/formats.md.
"""

from __future__ import annotations

import functools
import io
import json
import math
import struct
from collections.abc import Iterator, Mapping
from typing import Any

from .extents import LARGEST_INDEX, Extent, Listed, Stream, crc32c, crc32c_of, read_all, require
from .protobuf import fields, numbers_in, read_span, read_varint, varint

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


def _block(table: bytes, handle: Stream) -> Iterator[tuple[bytes, bytes]]:
    """The keys and values of the block whose offset and size come next in `handle`."""
    offset, size = read_varint(handle), read_varint(handle)
    typed, stored_crc = table[offset : offset + size + 1], table[offset + size + 1 : offset + size + 5]
    require(_masked(crc32c(typed)).to_bytes(4, "little") == stored_crc, "a block's checksum does not match")
    block = typed[:-1]
    if typed[-1:] != _PLAIN:
        import cramjam

        require(read_varint(io.BytesIO(block)) <= 32 * len(block), "a block claims more than snappy can hold")
        try:
            block = bytes(cramjam.snappy.decompress_raw(block))
        except cramjam.DecompressionError as error:
            raise ValueError(error) from error
    end, entries, key = len(block) - 4 - 4 * int.from_bytes(block[-4:], "little"), io.BytesIO(block), b""
    while entries.tell() < end:
        shared, fresh, length = read_varint(entries), read_varint(entries), read_varint(entries)
        key = key[:shared] + entries.read(fresh)
        yield key, entries.read(length)


def _entries(table: bytes) -> list[tuple[bytes, bytes]]:
    """Gives the keys and values of a whole table, the header first."""
    require(table.endswith(TABLE_END), "its footer is missing")
    footer = io.BytesIO(table[-_FOOTER_BYTES:])
    read_varint(footer)  # skips the offset and the size of the metaindex, which is empty
    read_varint(footer)
    entries, expanded = [], 0
    for _, handle in _block(table, footer):
        for key, value in _block(table, io.BytesIO(handle)):
            entries.append((key, value))
            expanded += len(key) + len(value)
            require(expanded <= LARGEST_INDEX, "it is too large for an index")
    require(entries and not entries[0][0], "it has no header")
    return entries


def _check_raw(crc: int, stream: Stream, size: int) -> None:
    require(_masked(crc32c_of(stream, size)) == crc, "a tensor's checksum does not match")


def _check_strings(entry: bytes, stream: Stream, size: int) -> None:
    """Checks the checksum of a tensor of strings.

    The lengths come first as varints, but the checksum takes them as 32-bit numbers.
    """
    message, stop = io.BytesIO(entry), stream.tell() + size
    shape = read_span(message, dict(fields(message, 0, len(entry))).get(_SHAPE, range(0)))
    axes = io.BytesIO(shape)
    count = math.prod(numbers_in(read_span(axes, axis)).get(1, 0) for _, axis in fields(axes, 0, len(shape)))
    lengths = [read_varint(stream) for _ in range(min(count, size))]
    crc = crc32c(b"".join(length.to_bytes(8 if length >> 32 else 4, "little") for length in lengths))
    crc = crc32c_of(stream, stop - stream.tell(), crc)
    require(_masked(crc) == numbers_in(entry).get(_CRC, 0), "a tensor's checksum does not match")


def shard_names(index: str, count: int, stored: int | None = None) -> list[str]:
    """Gives the names of an index's shards: the first `stored` of the `count` names, or all."""
    numbers = range(min(stored or count, count))
    return [f"{index.removesuffix('.index')}.data-{number:05d}-of-{count:05d}" for number in numbers]


def listed(stream: Stream, name: str) -> Listed:
    """Gives the shards that an index lists, with the extent of each tensor in them.

    Only the shards that hold a tensor need exist: the count in their names may be a generation.
    """
    (_, header), *entries = _entries(read_all(stream))
    settings = numbers_in(header)
    require(0 < settings.get(_COUNT, 0) <= MOST_SHARDS, "its header has no count of shards")
    names = shard_names(name, settings[_COUNT], settings.get(_STORED_COUNT))
    shards: Listed = {each: [] for each in names}
    for _, entry in entries:
        found = numbers_in(entry)
        if _SLICES in found:  # each has an entry of its own
            continue
        check: functools.partial[None] | None = functools.partial(_check_raw, found.get(_CRC, 0))
        if found.get(_DTYPE) == _STRING and not settings.get(_BIG_ENDIAN):
            check = functools.partial(_check_strings, entry)
        elif found.get(_DTYPE) in (_STRING, _VARIANT):
            check = None
        shards[names[found.get(_SHARD, 0)]].append(Extent(found.get(_OFFSET, 0), found.get(_SIZE, 0), check))
    return shards


def extras(stream: Stream) -> dict[str, Any]:
    """The JSON that tensorenv has added to the header."""
    header = _entries(read_all(stream))[0][1]
    message = io.BytesIO(header)
    span = dict(fields(message, 0, len(header))).get(_EXTRAS)
    return dict(json.loads(read_span(message, span))) if span else {}


def renamed(stream: Stream, new_names: Mapping[str, str]) -> bytes:
    """Gives the same index, for the count of shards that the new names have. Its table has one block of entries."""
    count = int(next(iter(new_names.values())).rpartition("-")[2])
    entries = _entries(read_all(stream))
    settings = numbers_in(entries[0][1])
    changed = {_COUNT: count, _STORED_COUNT: settings.get(_STORED_COUNT) or settings[_COUNT]}
    appended = b"".join(varint(field << 3) + varint(value) for field, value in changed.items())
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
