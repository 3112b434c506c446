"""Builds a table, with the same bytes that TensorFlow's builder gives."""

from __future__ import annotations

import struct
from collections.abc import Sequence

import numpy as np

from ..wire import varint
from .layout import encode_footer, encode_handle, seal

_BLOCK_BYTES = 1 << 18
_RESTART_INTERVAL = 16
_COMPARED_AT_ONCE = 96


def _shared(first: bytes, second: bytes) -> int:
    size = min(len(first), len(second))
    return size - ((int.from_bytes(first[:size]) ^ int.from_bytes(second[:size])).bit_length() + 7) // 8


def _shared_prefixes(keys: Sequence[bytes]) -> list[int]:
    """How many bytes each key shares with the one before."""
    if not keys:
        return []
    table = np.array(keys, f"S{_COMPARED_AT_ONCE}").view(np.uint8).reshape(len(keys), -1)
    differs = table[1:] != table[:-1]
    lengths = np.fromiter(map(len, keys), np.int64, len(keys))
    shared: list[int] = [0, *np.minimum(differs.argmax(axis=1), lengths[:-1]).tolist()]
    for before in np.flatnonzero(~differs.any(axis=1)).tolist():
        shared[before + 1] = _shared(keys[before], keys[before + 1])
    return shared


def _finish_block(entries: list[bytes], restarts: list[int]) -> bytes:
    restarts = restarts or [0]
    return b"".join(entries) + struct.pack(f"<{len(restarts) + 1}I", *restarts, len(restarts))


def _entry(shared: int, fresh: bytes, value: bytes) -> bytes:
    if shared | len(fresh) | len(value) < 0x80:
        return b"%c%c%c%b%b" % (shared, len(fresh), len(value), fresh, value)
    return varint(shared) + varint(len(fresh)) + varint(len(value)) + fresh + value


def _separator(last: bytes, following: bytes | None) -> bytes:
    """A short key that is at least `last` and below `following`."""
    at = len(last) - len(last.lstrip(b"\xff")) if following is None else _shared(last, following)
    if at < len(last) and (following is None or last[at] + 1 < following[at]):
        return last[:at] + bytes([last[at] + 1])
    return last


def _data_blocks(keys: Sequence[bytes], values: Sequence[bytes]) -> list[tuple[bytes, int]]:
    """Each block, and the number of the first entry after it."""
    blocks = []
    entries: list[bytes] = []
    restarts: list[int] = []
    size = 0
    for number, (key, value, shared) in enumerate(zip(keys, values, _shared_prefixes(keys), strict=True)):
        if size + 4 * len(restarts) + 4 >= _BLOCK_BYTES or (entries and len(key) + len(value) >= 2 * _BLOCK_BYTES):
            blocks.append((_finish_block(entries, restarts), number))
            entries, restarts, size = [], [], 0
        if not len(entries) % _RESTART_INTERVAL:
            restarts.append(size)
            shared = 0
        entries.append(entry := _entry(shared, key[shared:], value))
        size += len(entry)
    if entries:
        blocks.append((_finish_block(entries, restarts), len(keys)))
    return blocks


def encode_table(keys: Sequence[bytes], values: Sequence[bytes]) -> bytes:
    """The keys must be sorted and distinct."""
    out = bytearray()

    def add(block: bytes) -> bytes:
        handle = encode_handle(len(out), len(block))
        out.extend(seal(block))
        return handle

    index: list[bytes] = []
    restarts = [0]
    for block, end in _data_blocks(keys, values):
        index.append(_entry(0, _separator(keys[end - 1], keys[end] if end < len(keys) else None), add(block)))
        restarts.append(restarts[-1] + len(index[-1]))
    metaindex = add(_finish_block([], []))
    footer = encode_footer(metaindex, add(_finish_block(index, restarts[:-1])))
    return bytes(out + footer)
