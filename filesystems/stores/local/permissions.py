"""Chooses the modes and groups of new files and directories, so that a copy is never more open than its source.

A new entry is *like* one file, whose owner, group and mode it takes, and has *limits*: files whose readers alone it
lets in. With limits alone it gets the first one's mode less the umask, as from `cp`. It is created that closed, since
whoever opens it while it is still empty can read all that is written later.

What comes from outside into a team's setgid directory keeps the team's group, and has its mode narrowed to suit.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import struct
import sys
from collections.abc import Iterable, Sequence

from ...core.modes import Access, AclEntry, Group
from .platforms import UNSUPPORTED

_NO_MODES = (*UNSUPPORTED, errno.EPERM)  # as on FAT, and on mounted buckets
_RIGHTS = 0o777 | stat.S_ISVTX  # without its sticky bit, a directory that all may write to would be more open

# Linux keeps an ACL in an extended attribute: a version in four bytes, and then the entries. See acl(5).
_ACL, _ACL_FOR_NEW_ENTRIES = "system.posix_acl_access", "system.posix_acl_default"
_ACL_ENTRY = struct.Struct("<HHI")
_NAMED_USER, _OWNING_GROUP, _NAMED_GROUP = 0x02, 0x04, 0x08


def _acl(path: str, attribute: str = _ACL) -> tuple[AclEntry, ...]:
    """The entries that stand behind the group bits. There are none if the mode says it all."""
    if sys.platform != "linux":
        return ()
    try:
        entries = map(AclEntry._make, _ACL_ENTRY.iter_unpack(os.getxattr(path, attribute)[4:]))
    except OSError:  # it has none, or its filesystem has
        return ()
    behind = tuple(entry for entry in entries if entry.kind in (_NAMED_USER, _OWNING_GROUP, _NAMED_GROUP))
    return behind if len(behind) > 1 else ()


def _access(path: str) -> Access:
    found = os.stat(path)
    return Access(found.st_mode, Group(found.st_gid, _acl(path)))


def _accesses(paths: Iterable[str]) -> list[Access]:
    """Gives the mode and group of each of the paths that exists."""
    found = []
    for path in paths:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            found.append(_access(path))
    return found


def _group_of_new(path: str) -> Group:
    parent = os.path.dirname(path) or "."
    directory = os.stat(parent)
    inherits = directory.st_mode & stat.S_ISGID or sys.platform != "linux"  # as it always does on the BSDs
    return Group(directory.st_gid if inherits else os.getegid(), _acl(parent, _ACL_FOR_NEW_ENTRIES))


def _team_of(path: str) -> int | None:
    """The group that the directory above `path` gives to all its new entries, if it is setgid."""
    directory = os.stat(os.path.dirname(os.path.abspath(path)))
    return directory.st_gid if directory.st_mode & stat.S_ISGID else None


def _set_mode(path: str, mode: int) -> None:
    try:
        os.chmod(path, mode)
    except OSError as error:
        if error.errno not in _NO_MODES:
            raise


def is_more_open(path: str, limit: str) -> bool:
    """Whether `path` lets in anyone who may not read `limit`."""
    found = _access(path)
    return found.within(_accesses([limit])) != found.mode


def limit(path: str, limits: Sequence[str]) -> None:
    """Closes an entry that exists to whoever may not read one of `limits`."""
    found = _access(path)
    if (narrowed := found.within(_accesses(limits))) != found.mode:
        _set_mode(path, stat.S_IMODE(narrowed))


class Permissions:
    """For one new entry: create it with `first_mode`, and then `apply` the rest. A missing path does not count."""

    def __init__(self, like: str | None, limits: Sequence[str]) -> None:
        self._like: Access | None = None
        if like:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                self._owner, self._team, self._like = os.stat(like).st_uid, _team_of(like), _access(like)
        self._limits = _accesses(limits)

    def __bool__(self) -> bool:
        return bool(self._like or self._limits)

    def first_mode(self, path: str, *, is_directory: bool = False) -> int:
        """Gives the mode to create the entry with."""
        if self._like:
            return self._like.mode & stat.S_IRWXU  # until it has the right group
        source = self._limits[0].mode
        if stat.S_ISDIR(source) != is_directory:  # such as the archive that a directory comes from
            source = 0o777 if is_directory else 0o666
        mode = source & _RIGHTS | stat.S_IRUSR | stat.S_IWUSR  # the copy of a read-only template is there to be edited
        return Access(mode, _group_of_new(path)).within(self._limits)

    def apply(self, path: str) -> None:
        """Gives the new entry the owner, group and mode of `like`, within the limits and as far as we may."""
        if (like := self._like) is None:
            return
        new = os.stat(path)
        group = Group(new.st_gid, _acl(path))
        joins_a_team = _team_of(path) not in (None, self._team)
        group_id = new.st_gid if joins_a_team else like.group.id
        if (self._owner, group_id) != (new.st_uid, new.st_gid):
            with contextlib.suppress(OSError):  # then our own group gets no more than others had
                os.chown(path, self._owner if os.geteuid() == 0 else -1, group_id)
                group = group._replace(id=group_id)
        mode = Access(like.mode_for(group) & _RIGHTS, group).within(self._limits)
        if stat.S_ISDIR(new.st_mode):  # which we have yet to fill, and which hands on its group as its parent does
            mode |= stat.S_IRWXU | new.st_mode & stat.S_ISGID
            if group.id == like.group.id:
                mode |= like.mode & stat.S_ISGID
        _set_mode(path, mode)
