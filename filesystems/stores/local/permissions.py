"""The modes and groups of new files and directories, chosen so that a copy is never more open than its source.

A new entry is *like* one file, whose owner, group and mode it takes, and has *limits*: files whose readers alone it
lets in. With limits alone it gets the first one's mode less the umask, as from `cp`. It is created that
closed, since whoever opens it while it is still empty can read all that is written later.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import sys
from collections.abc import Iterable, Sequence

from ...core.modes import allowed_by
from .platforms import UNSUPPORTED

_NO_MODES = (*UNSUPPORTED, errno.EPERM)  # as on FAT, and on mounted buckets
_RIGHTS = 0o777 | stat.S_ISVTX  # without its sticky bit, a directory that all may write to would be more open


def _stats(paths: Iterable[str]) -> list[os.stat_result]:
    """Of those that exist."""
    found = []
    for path in paths:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            found.append(os.stat(path))
    return found


def _for_group(found: os.stat_result, group: int) -> int:
    """Its mode, as it is for that group: the members of another one than its own are among the others."""
    if found.st_gid == group:
        return found.st_mode
    return found.st_mode & (~stat.S_IRWXG | (found.st_mode & stat.S_IRWXO) << 3)


def _within(mode: int, group: int, limits: Iterable[os.stat_result]) -> int:
    """`mode`, for an entry of that group, closed to whoever may not read one of `limits`."""
    for limit in limits:
        mode &= allowed_by(_for_group(limit, group))
    return mode


def _group_of_new(path: str) -> int:
    directory = os.stat(os.path.dirname(path) or ".")
    inherits = directory.st_mode & stat.S_ISGID or sys.platform != "linux"  # as it always does on the BSDs
    return directory.st_gid if inherits else os.getegid()


def _set_mode(path: str, mode: int) -> None:
    try:
        os.chmod(path, mode)
    except OSError as error:
        if error.errno not in _NO_MODES:
            raise


def limit(path: str, limits: Sequence[str]) -> None:
    """Closes an entry that exists to whoever may not read one of `limits`."""
    found = os.stat(path)
    mode = stat.S_IMODE(found.st_mode)
    if (narrowed := _within(mode, found.st_gid, _stats(limits))) != mode:
        _set_mode(path, narrowed)


class Permissions:
    """For one new entry: create it with `first_mode`, and then `apply` the rest. A missing path does not count."""

    def __init__(self, like: str | None, limits: Sequence[str]) -> None:
        self._like = next(iter(_stats([like] if like else [])), None)
        self._limits = _stats(limits)

    def __bool__(self) -> bool:
        return bool(self._like or self._limits)

    def first_mode(self, path: str) -> int:
        if self._like:
            return self._like.st_mode & stat.S_IRWXU  # until it has the right group
        return _within(self._limits[0].st_mode & _RIGHTS, _group_of_new(path), self._limits)

    def apply(self, path: str) -> None:
        if (like := self._like) is None:
            return
        new = os.stat(path)
        group = new.st_gid
        if (like.st_uid, like.st_gid) != (new.st_uid, new.st_gid):
            with contextlib.suppress(OSError):  # then our own group gets no more than others had
                os.chown(path, like.st_uid if os.geteuid() == 0 else -1, like.st_gid)
                group = like.st_gid
        mode = _within(_for_group(like, group) & _RIGHTS, group, self._limits)
        if stat.S_ISDIR(new.st_mode):  # which we have yet to fill, and which hands on its group as its parent does
            mode |= stat.S_IRWXU | new.st_mode & stat.S_ISGID
        _set_mode(path, mode)
