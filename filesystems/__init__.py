"""One filesystem layer, with TensorFlow's status codes, over local disk and every fsspec store."""

import sys

from . import errors, gfile, integrations
from .core.backend import Backend, FileStat, Guarantees, Listing, Reader, WriteMode, Writer
from .operations.atomic import atomic_write
from .operations.registry import configure, register
from .path import Path

__all__ = [
    "Backend",
    "FileStat",
    "Guarantees",
    "Listing",
    "Path",
    "Reader",
    "WriteMode",
    "Writer",
    "atomic_write",
    "configure",
    "errors",
    "gfile",
    "integrations",
    "register",
]

sys.modules[f"{__name__}.backend"] = sys.modules[__name__]  # where the first release's pickles look for these names
