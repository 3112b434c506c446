"""One filesystem layer, with TensorFlow's status codes, over local disk and every fsspec store.

To read the source, start at `core.backend`, which says what a store must supply. `stores` has the backends, `streams`
opens files on them, and `operations` has each algorithm once. `gfile` and `path` are thin layers on top.
"""

from . import errors, gfile, integrations
from .core.backend import Backend, FileStat, Guarantees, Listing, Reader, WriteMode, Writer
from .core.exports import publish_classes
from .operations.as_local import as_local
from .operations.cache import cached
from .operations.opening.atomic import atomic_write
from .operations.opening.open_file import open
from .operations.sync.passes import SyncReport, sync
from .operations.trees.scandir import DirEntry, scandir
from .operations.urls.options import configure
from .operations.urls.registry import register
from .operations.urls.signing import signed_url
from .path import Path

__version__ = "0.2.0"
__all__ = [
    "Backend",
    "DirEntry",
    "FileStat",
    "Guarantees",
    "Listing",
    "Path",
    "Reader",
    "SyncReport",
    "WriteMode",
    "Writer",
    "as_local",
    "atomic_write",
    "cached",
    "configure",
    "errors",
    "gfile",
    "integrations",
    "open",
    "register",
    "scandir",
    "signed_url",
    "sync",
]

publish_classes(__name__)
