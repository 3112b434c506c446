"""Encodes the exact difference between two versions of a piece, in few bytes. docs/formats.md has the layout.

An optimizer step moves most bfloat16 weights not at all, and the rest by a unit or two in their last place. So it
stores where values have changed, and by how much their bit patterns have, as integers. Both are small numbers, which
zstd codes well. The elements go in *blocks* of a fixed count, in C order, so that any piece takes bounded memory.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from filesystems.errors import DataLossError

from ...core.dtypes import Array, DType

BLOCK = 1 << 20  # elements
_SKIP = 255  # among the gaps: so many elements have not changed, and the gap goes on
_HEAD = struct.Struct("<III")  # a block's number, the count of its gap bytes, and that of its changes
_SIZE = struct.Struct("<I")


class Changes(NamedTuple):
    """The changes to one block. Adding `deltas` to the bit patterns, modulo their width, gives the new ones."""

    block: int
    positions: Array  # within the block
    deltas: Array


def bits_type(dtype: DType) -> np.dtype[Any] | None:
    """Gives the unsigned integer type that is as wide as `dtype`; None for a type that has no differences."""
    return np.dtype(f"u{dtype.itemsize}") if dtype.is_raw and dtype.itemsize in (1, 2, 4, 8) else None


def in_blocks(chunks: Iterable[Array], bits: np.dtype[Any]) -> Iterator[Array]:
    """Cuts contiguous runs of elements anew, into flat blocks of their bit patterns. It copies only across runs."""
    parts: list[Array] = []
    count = 0
    for chunk in chunks:
        rest = chunk.reshape(-1).view(bits)
        while len(rest):
            parts.append(rest[: BLOCK - count])
            rest, count = rest[len(parts[-1]) :], count + len(parts[-1])
            if count == BLOCK:
                yield parts[0] if len(parts) == 1 else np.concatenate(parts)
                parts, count = [], 0
    if parts:
        yield parts[0] if len(parts) == 1 else np.concatenate(parts)


def encode_and_update(block: int, old: Array, new: Array) -> bytes:
    """Makes one block of `old` equal to `new`, and gives the difference, which is empty if they were equal."""
    import cramjam

    positions = (old != new).nonzero()[0]
    if not len(positions):
        return b""
    values = new.take(positions)
    deltas = values - old.take(positions)
    old[positions] = values
    # Zigzag: -1, 1, -2, 2 become 1, 2, 3, 4, so that the high bytes of a small difference are zero.
    signs = deltas.view(f"i{deltas.itemsize}") >> (8 * deltas.itemsize - 1)
    zigzag = (deltas << 1) ^ signs.view(deltas.dtype)
    planes = zigzag.view(np.uint8).reshape(len(positions), -1).T
    gaps = _gaps_before(positions)
    streams = [bytes(cramjam.zstd.compress(np.ascontiguousarray(each), level=1)) for each in (gaps, *planes)]
    return _HEAD.pack(block, len(gaps), len(positions)) + b"".join(_SIZE.pack(len(each)) + each for each in streams)


def _gaps_before(positions: Array) -> Array:
    """For each change, how many elements before it have none: any number of `_SKIP`, and then a byte for the rest."""
    gaps = np.diff(positions.astype(np.int32), prepend=np.int32(-1)) - 1
    skips = gaps // _SKIP
    ends: Array = np.cumsum(skips + 1)
    encoded = np.full(ends[-1], _SKIP, np.uint8)
    encoded[ends - 1] = gaps - skips * _SKIP
    return encoded


def decode(data: Any, bits: np.dtype[Any], count: int) -> Iterator[Changes]:
    """Yields the changed blocks of a piece of `count` elements, in order. Raises DATA_LOSS for a malformed one."""
    import cramjam

    view, at, last_block = memoryview(data), 0, -1

    def stream(length: int) -> Array:
        nonlocal at
        [size], out = _SIZE.unpack_from(view, at), np.empty(length, np.uint8)
        at += _SIZE.size + size
        if at > len(view) or cramjam.zstd.decompress_into(view[at - size : at], out) != length:
            raise ValueError("a stream is cut short")
        return out

    while at < len(view):
        try:
            block, gap_count, change_count = _HEAD.unpack_from(view, at)
            at, length = at + _HEAD.size, min(BLOCK, count - block * BLOCK)
            if block <= last_block or not 0 < change_count <= gap_count <= length:
                raise ValueError("a block is out of place")
            gaps = stream(gap_count)
            is_change = gaps != _SKIP
            positions = np.cumsum(gaps + is_change, dtype=np.intp).compress(is_change) - 1
            if len(positions) != change_count or positions[-1] >= length:
                raise ValueError("its positions do not fit")
            planes = np.empty((change_count, bits.itemsize), np.uint8)
            for plane in planes.T:
                plane[...] = stream(change_count)
        except (struct.error, cramjam.DecompressionError, ValueError) as error:
            raise DataLossError(f"its difference is malformed: {error}") from error
        zigzag, last_block = planes.view(bits).reshape(-1), block
        yield Changes(block, positions, (zigzag >> 1) ^ -(zigzag & 1))


def applied(blocks: Iterable[Array], differences: Sequence[Iterable[Changes]]) -> Iterator[Array]:
    """Yields each block with all its changes made. A changed block is a copy, so the given ones stay as they are."""
    sources = list(map(iter, differences))
    coming = [next(source, None) for source in sources]
    for number, block in enumerate(blocks):
        is_copy = False
        for at, changes in enumerate(coming):
            if changes and changes.block == number:
                if not is_copy:
                    block, is_copy = block.copy(), True
                block[changes.positions] += changes.deltas
                coming[at] = next(sources[at], None)
        yield block
