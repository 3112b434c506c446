"""Sizes as people type and read them."""

from __future__ import annotations

import math
import re

from ..errors import InvalidArgumentError

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgtp])(i?))?b?\s*", re.I)


def parse_size(size: int | float | str) -> int:
    """`500MB` and `2g` are powers of 1000, `2GiB` of 1024."""
    count = 0.0
    if isinstance(size, str) and (match := _SIZE.fullmatch(size)):
        count = float(match[1]) * (1024 if match[3] else 1000) ** (
            "kmgtp".index(match[2].lower()) + 1 if match[2] else 0
        )
    elif isinstance(size, int | float):
        count = size
    if not 1 <= count < math.inf:
        raise InvalidArgumentError(f"{size!r} is not a size; write a number of bytes, or as in 500MB, 2GiB or 1.5g")
    return round(count)


def format_size(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if size < 999.95 or unit == "TB":
            break
        size /= 1000
    return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
