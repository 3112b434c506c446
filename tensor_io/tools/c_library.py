"""Builds the linkable C library. Its sources are in the `env` package, which is found by its path, and not imported."""

from __future__ import annotations

import errno
from pathlib import Path

from filesystems import internal as fs
from filesystems.errors import code_for_errno

from ..core import dtypes

SOURCES = Path(__file__).parents[2] / "env" / "native"


def build() -> Path:
    """Builds the library, and gives its path. The C gets its tables from here, so that each exists once."""
    sizes = {number: dtype.itemsize for number, dtype in dtypes.BY_NUMBER.items() if dtype.is_raw}
    tables = {
        "CODES_BY_ERRNO": [int(code_for_errno(number)) for number in range(max(errno.errorcode) + 1)],
        "TYPE_SIZES": [sizes.get(number, 0) for number in range(max(sizes) + 1)],
    }
    return fs.build("libtensorenv.so", SOURCES.glob("*.[ch]"), tables)
