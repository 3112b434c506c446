"""Supplies CRCs whose parts can be computed apart and then joined."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from fastcrc import crc32

_MASK_OFFSET = 0xA282EAD8
_ONE = 1 << 31  # the polynomial 1, in a CRC's reflected bit order


def _multiply(a: int, b: int, polynomial: int) -> int:
    product = 0
    while a:
        if a & _ONE:
            product ^= b
        a = (a << 1) & 0xFFFFFFFF
        b = (b >> 1) ^ (polynomial if b & 1 else 0)
    return product


@functools.lru_cache(maxsize=4096)
def _shift(size: int, polynomial: int) -> int:
    """x to the power of 8 * size."""
    if size < 2:
        return _ONE >> (8 * size)
    half = _shift(size // 2, polynomial)
    square = _multiply(half, half, polynomial)
    return _multiply(square, _ONE >> 8, polynomial) if size % 2 else square


class Crc(NamedTuple):
    """One kind of CRC-32."""

    update: Callable[..., int]  # (data, the CRC so far = 0)
    polynomial: int

    def join(self, first: int, second: int, second_size: int) -> int:
        """Gives the CRC of two runs of bytes, one after the other, from the CRC of each."""
        return _multiply(first, _shift(second_size, self.polynomial), self.polynomial) ^ second if first else second


crc32c: Callable[..., int] = crc32.iscsi
CASTAGNOLI = Crc(crc32c, 0x82F63B78)
ZIP = Crc(crc32.iso_hdlc, 0xEDB88320)


def mask(crc: Any) -> Any:
    """Rotates and offsets a CRC, which is how TensorFlow stores every one. It takes an int or an int64 array."""
    return ((crc >> 15 | crc << 17) + _MASK_OFFSET) & 0xFFFFFFFF


def unmask(masked: Any) -> Any:
    """Undoes `mask`."""
    rotated = (masked - _MASK_OFFSET) & 0xFFFFFFFF
    return (rotated >> 17 | rotated << 15) & 0xFFFFFFFF
