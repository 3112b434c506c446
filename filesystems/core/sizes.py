"""Parses and formats sizes as people type and read them."""

from __future__ import annotations

import math
import re

from ..errors import InvalidArgumentError

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgtp])(i?))?b?\s*", re.I)


def parse_size(size: int | float | str) -> int:
    """Gives a size as a number of bytes. `500MB` and `2g` are powers of 1000, and `2GiB` of 1024."""
    count = 0.0
    if isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        number, prefix, is_binary = match.groups()
        power = "kmgtp".index(prefix.lower()) + 1 if prefix else 0
        count = float(number) * (1024 if is_binary else 1000) ** power
    elif isinstance(size, int | float):
        count = size
    if not 1 <= count < math.inf:
        raise InvalidArgumentError(f"{size!r} is not a size; write a number of bytes, or as in 500MB, 2GiB or 1.5g")
    return round(count)


def format_size(size: float) -> str:
    """Gives a number of bytes as text such as `1.5 GB`, in powers of 1000."""
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size < 999.95 or unit == "TB":
            break
        size /= 1000
    return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
