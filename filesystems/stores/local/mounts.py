"""Finds out what a mount lacks.

A failed call can ruin the file that it was made on, so it is tried on a scratch file.
"""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator

from ...core.logs import logger
from ...core.paths import staged_for, staging_name
from ...errors import OpError, PermissionDeniedError, UnimplementedError
from .platforms import UNSUPPORTED, system

_log = logger(__name__)


def _scratch_path(path: str) -> str:
    """Named as the staging file of the same target, so that it is cleared up like one after a crash."""
    directory, name = os.path.split(path)
    return os.path.join(directory, staging_name(staged_for(name) or name))


@contextlib.contextmanager
def _removing(*paths: str) -> Iterator[None]:
    try:
        yield
    finally:
        for path in paths:
            with contextlib.suppress(OSError):
                os.unlink(path)


def takes_rewrites(path: str) -> bool:
    """Whether the mount that holds `path` lets a writer go back and change bytes."""
    scratch = _scratch_path(path)
    try:
        with _removing(scratch), open(scratch, "xb", buffering=0) as file:
            file.write(b"xx")
            file.seek(0)
            file.write(b"y")
    except OSError as error:
        _log.info("writing %s front to back, since this mount has refused a rewrite: %s", path, error.strerror)
        return False
    return True


def rename(source: str, target: str, overwrite: bool = True) -> None:
    """Renames a file or a directory. If the mount cannot, the error says so and what to do."""
    try:
        system().rename(source, target, overwrite)
    except OSError as error:
        advice = "if it is a mounted bucket, use the bucket's own URL"
        refusal: OpError
        if error.errno in UNSUPPORTED:
            refusal = UnimplementedError(f"this mount cannot rename, so no file can appear whole; {advice}")
        elif error.errno == errno.EPERM:
            refusal = PermissionDeniedError(f"renaming was refused ({error.strerror}); {advice}")
        else:
            raise
        refusal.errno = error.errno
        raise refusal from error


def require_rename(path: str) -> None:
    """Raises if the mount cannot rename, before much is written that could never get its name."""
    first, second = _scratch_path(path), _scratch_path(path)
    with _removing(first, second):
        open(first, "xb").close()
        rename(first, second)
