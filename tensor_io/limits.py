"""Limits far above real use, beyond which a file or a state is refused before it can exhaust memory or time."""

from __future__ import annotations

import math

from filesystems.errors import DataLossError

INDEX_BYTES = 1 << 30  # a bundle's index, stored or decompressed, and its keys once expanded
HEADER_BYTES = 100_000_000  # a safetensors header or index: that library's own limit
STATE_FILE_BYTES = 1 << 26
RANK = 64  # NumPy's own limit
NESTING = 100
SHARDS = 99_999  # five digits in a file name
SNAPPY_RATIO = 32  # the format cannot do better than 22 to 1
DEFLATE_RATIO = 1100  # nor this one better than 1032 to 1


def element_count(shape: tuple[int, ...], itemsize: int) -> int:
    """Gives DATA_LOSS for a stored shape that no array can have."""
    if len(shape) > RANK:
        raise DataLossError(f"rank {len(shape)} is above the limit of {RANK}")
    if any(type(size) is not int or size < 0 for size in shape) or math.prod(filter(None, shape)) * itemsize >> 63:
        raise DataLossError(f"{str(list(shape))[:200]} is not a possible shape")
    return math.prod(shape)
