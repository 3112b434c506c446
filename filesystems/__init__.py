"""One filesystem layer, with TensorFlow's status codes, over local disk and every fsspec store."""

from . import errors, gfile
from .backend import Backend, FileStat, Guarantees, Listing, Reader, WriteMode, Writer
from .registry import configure, register
from .streams import atomic_write

__all__ = [
    "Backend",
    "FileStat",
    "Guarantees",
    "Listing",
    "Reader",
    "WriteMode",
    "Writer",
    "atomic_write",
    "configure",
    "errors",
    "gfile",
    "register",
]
