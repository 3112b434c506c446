"""Handles the tensors that are not raw bytes: strings, and variants, which we check but cannot return."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from filesystems.errors import DataLossError
from filesystems.internal import protobuf

from ...core.checksum import crc32c, mask
from ...core.dtypes import Array
from ..shared import varints


def _stored_crc(crc: int) -> bytes:
    return int(mask(crc)).to_bytes(4, "little")


def _lengths_crc(lengths: Array) -> int:
    """The checksums cover the lengths as fixed-width numbers, not as the varints that are stored."""
    if int(lengths.max(initial=0)) >> 32:
        return crc32c(b"".join(n.to_bytes(8 if n >> 32 else 4, "little") for n in lengths.tolist()))
    return crc32c(lengths.astype("<u4"))


def encode_strings(values: Iterable[bytes]) -> tuple[bytes, int]:
    """Encodes a string tensor as its lengths, their CRC and its bytes. Gives that, and the CRC for its entry."""
    items = list(values)
    lengths = np.fromiter(map(len, items), np.uint64, len(items))
    crc = _lengths_crc(lengths)
    prefix = b"".join(field[1:] or b"\0" for field in varints.number_fields(1, lengths))
    stored = b"".join([prefix, _stored_crc(crc), *items])
    return stored, crc32c(memoryview(stored)[len(prefix) :], crc)


def decode_strings(stored: Any, count: int, expected_crc: int | None) -> Array:
    """Decodes `count` strings into an array of objects. They are verified unless `expected_crc` is None."""
    lengths, at = varints.read_packed(stored, count)
    sizes = lengths.tolist()
    if at + 4 + sum(sizes) != len(stored):
        raise DataLossError("its string lengths do not add up to its size")
    view = memoryview(stored)
    crc = _lengths_crc(lengths)
    if expected_crc is not None and (view[at : at + 4] != _stored_crc(crc) or crc32c(view[at:], crc) != expected_crc):
        raise DataLossError("its checksum does not match")
    values = np.empty(count, object)
    at += 4
    for number, size in enumerate(sizes):
        values[number] = bytes(view[at : at + size])
        at += size
    return values


def check_variants(stored: Any, count: int, expected_crc: int | None) -> None:
    """Raises DATA_LOSS unless the bytes are `count` variants with this CRC."""
    view = memoryview(stored)
    at = crc = 0
    for _ in range(count):
        size, at = protobuf.read_varint(view, at)
        crc = crc32c(view[at : at + size], crc32c(size.to_bytes(8, "little"), crc))
        crc = crc32c(view[at + size : at + size + 4], crc)
        at += size + 4
    if at != len(view) or crc != expected_crc:
        raise DataLossError("its checksum does not match")
