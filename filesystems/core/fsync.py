"""Makes the names of files survive a power cut, by calling fsync on their directories."""

from __future__ import annotations

import contextlib
import time

from ..errors import PermissionDeniedError
from .failures import reporting
from .location import Location
from .logs import logger

_log = logger(__name__)


def sync_dir(location: Location) -> None:
    """Makes the entries of one directory durable."""
    with reporting("sync directory", location):
        started = time.monotonic()
        location.backend.sync_dir(location.path)
    if location.backend.guarantees.real_directories:
        _log.debug("synced the directory %s in %.3f s", location, time.monotonic() - started)


def sync_ancestors(location: Location) -> None:
    """Makes the name of a file or a directory durable, whichever process made it or its parents."""
    ancestor = location.absolute()
    while location.backend.guarantees.real_directories and not ancestor.is_root:
        ancestor = ancestor.parent
        with contextlib.suppress(PermissionDeniedError):  # one that we may not read is not new
            sync_dir(ancestor)
