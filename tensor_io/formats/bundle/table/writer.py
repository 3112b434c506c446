"""Builds a table, with the same bytes that TensorFlow's builder gives."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from filesystems.internal import protobuf

from ....core.dtypes import Array
from .layout import encode_footer, encode_handle, seal

_BLOCK_BYTES = 1 << 18
_RESTART_INTERVAL = 16
_COMPARED_AT_ONCE = 96


def _shared(first: bytes, second: bytes) -> int:
    size = min(len(first), len(second))
    return size - ((int.from_bytes(first[:size]) ^ int.from_bytes(second[:size])).bit_length() + 7) // 8


def _lengths(items: Sequence[bytes]) -> Array:
    return np.fromiter(map(len, items), np.int64, len(items))


def _shared_prefixes(keys: Sequence[bytes], lengths: Array) -> Array:
    """How many bytes each key shares with the one before."""
    width = int(np.clip(lengths.max(), 1, _COMPARED_AT_ONCE))
    table = np.array(keys, f"S{width}").view(np.uint8).reshape(len(keys), -1)
    differs = table[1:] != table[:-1]
    shared = np.concatenate([[0], np.minimum(differs.argmax(axis=1), lengths[:-1])])
    for before in np.flatnonzero(~differs.any(axis=1)).tolist():
        shared[before + 1] = _shared(keys[before], keys[before + 1])
    return shared


def _finish_block(parts: Iterable[bytes], restarts: list[int]) -> bytes:
    restarts = restarts or [0]
    return b"".join(parts) + struct.pack(f"<{len(restarts) + 1}I", *restarts, len(restarts))


def _heading(shared: int, fresh: int, value: int) -> bytes:
    return protobuf.varint(shared) + protobuf.varint(fresh) + protobuf.varint(value)


def _headings(numbers: Array) -> list[bytes]:
    """`_heading` for each row. Nearly all are three bytes."""
    headings: list[bytes] = numbers.astype(np.uint8).view("V3").ravel().tolist()
    for row in np.flatnonzero((numbers >= 0x80).any(axis=1)).tolist():
        headings[row] = _heading(*numbers[row].tolist())
    return headings


def _separator(last: bytes, following: bytes | None) -> bytes:
    """A short key that is at least `last` and below `following`."""
    at = len(last) - len(last.lstrip(b"\xff")) if following is None else _shared(last, following)
    if at < len(last) and (following is None or last[at] + 1 < following[at]):
        return last[:at] + bytes([last[at] + 1])
    return last


def _data_blocks(keys: Sequence[bytes], values: Sequence[bytes]) -> Iterator[tuple[bytes, int]]:
    """Each block, and the number of the first entry after it."""
    key_sizes, value_sizes = _lengths(keys), _lengths(values)
    prefixes = _shared_prefixes(keys, key_sizes)
    least_ends = np.cumsum(3 + key_sizes - prefixes + value_sizes)
    start = 0
    while start < len(keys):
        # Lay out enough entries to fill a block, then see where it ends.
        window = slice(start, int(np.searchsorted(least_ends, least_ends[start] + _BLOCK_BYTES)) + 1)
        shared = prefixes[window].copy()
        shared[::_RESTART_INTERVAL] = 0
        headings = _headings(np.stack([shared, key_sizes[window] - shared, value_sizes[window]], axis=1))
        sizes = _lengths(headings) + key_sizes[window] - shared + value_sizes[window]
        ends = np.cumsum(sizes)
        is_last = ends + 4 * (np.arange(len(ends)) // _RESTART_INTERVAL + 2) >= _BLOCK_BYTES
        is_last[:-1] |= (key_sizes[window] + value_sizes[window])[1:] >= 2 * _BLOCK_BYTES
        count = int(is_last.argmax()) + 1 if is_last.any() else len(ends)
        fresh = [key[skip:] for key, skip in zip(keys[window], shared[:count].tolist(), strict=False)]
        parts = itertools.chain.from_iterable(zip(headings, fresh, values[window], strict=False))
        start += count
        yield _finish_block(parts, (ends - sizes)[:count:_RESTART_INTERVAL].tolist()), start


def encode_table(keys: Sequence[bytes], values: Sequence[bytes]) -> bytes:
    """Builds a whole table. The keys must be sorted and distinct."""
    out = bytearray()

    def add(block: bytes) -> bytes:
        handle = encode_handle(len(out), len(block))
        out.extend(seal(block))
        return handle

    index: list[bytes] = []
    restarts = [0]
    for block, end in _data_blocks(keys, values) if keys else ():
        separator, handle = _separator(keys[end - 1], keys[end] if end < len(keys) else None), add(block)
        index.append(_heading(0, len(separator), len(handle)) + separator + handle)
        restarts.append(restarts[-1] + len(index[-1]))
    metaindex = add(_finish_block([], []))
    footer = encode_footer(metaindex, add(_finish_block(index, restarts[:-1])))
    return bytes(out + footer)
