"""Sets limits far above real use, beyond which a file or a state is refused before it can exhaust memory or time."""

from __future__ import annotations

import math

from filesystems.errors import DataLossError, InvalidArgumentError, ResourceExhaustedError

INDEX_BYTES = 1 << 30  # a bundle's index, stored or decompressed, and its keys once expanded; and the extras in an npz
HEADER_BYTES = 100_000_000  # a safetensors header or index: that library's own limit
ARRAY_HEADER_BYTES = 1 << 18  # in an npz; about 5,000 fields
STATE_FILE_BYTES = 1 << 23  # about 150,000 of our steps
# A small file may inflate this far, whatever its size. Beyond that, only in proportion to it.
INFLATED_BYTES = 1 << 27
INFLATED_INDEX_BYTES = 1 << 20  # a pickle or a configuration in a zip
INFLATED_VALUES = 4_000_000  # in the extras, each of which becomes a Python object
INFLATED_HEADER_BYTES = 1 << 21  # all array headers of an npz
RANK = 64  # NumPy's own limit
NESTING = 100
TIES = 256  # names for one stored tensor, each of which a load allocates
SHARDS = 99_999  # five digits in a file name
SNAPPY_RATIO = 32  # the format cannot do better than 22 to 1
DEFLATE_RATIO = 1100  # nor this one better than 1032 to 1


class LimitError(ResourceExhaustedError):
    """A file is beyond a limit. That does not prove it damaged."""


def require_writable(what: str, size: int, limit: int, advice: str) -> None:
    """Raises INVALID_ARGUMENT if `size` is above a reader's limit, so that no save writes what a load refuses."""
    if size > limit:
        raise InvalidArgumentError(f"{what} would take {size} bytes, above the limit of {limit}: {advice}")


def element_count(shape: tuple[int, ...], itemsize: int) -> int:
    """Counts the elements of a stored shape. Raises DATA_LOSS if no array can have it."""
    if len(shape) > RANK:
        raise DataLossError(f"rank {len(shape)} is above the limit of {RANK}")
    if any(type(size) is not int or size < 0 for size in shape) or math.prod(filter(None, shape)) * itemsize >> 63:
        raise DataLossError(f"{str(list(shape))[:200]} is not a possible shape")
    return math.prod(shape)
