"""Works out the permissions that keep a copy as private as the file or directory that it came from."""

from __future__ import annotations

import stat
from collections.abc import Iterable
from typing import NamedTuple


class AclEntry(NamedTuple):
    """One entry of a POSIX access control list."""

    kind: int
    rights: int
    owner: int  # the user or the group that it names


class Group(NamedTuple):
    """Those whom a mode's group bits are for. With a POSIX ACL, the bits are only the most that its entries give."""

    id: int
    acl: tuple[AclEntry, ...] = ()


class Access(NamedTuple):
    """Who may use a file or a directory."""

    mode: int  # the whole `st_mode`
    group: Group

    def mode_for(self, group: Group) -> int:
        """The mode that lets in no more people than this one, on an entry of that group."""
        if group == self.group:
            return self.mode
        for_anyone = self.mode & (self.mode >> 3) & stat.S_IRWXO  # since anyone may be in that group, or outside it
        for entry in self.group.acl:
            for_anyone &= entry.rights
        return self.mode & ~(stat.S_IRWXG | stat.S_IRWXO) | for_anyone << 3 | for_anyone

    def within(self, limits: Iterable[Access]) -> int:
        """Its mode, closed to whoever may not read one of `limits`."""
        mode = self.mode
        for limit in limits:
            mode &= _allowed_by(limit.mode_for(self.group))
        return mode


def _allowed_by(limit: int) -> int:
    """The bits that a copy may have, given the whole `st_mode` of a file or a directory that limits it.

    If the group, or others, may read the limit, it hides nothing from them: so a file that a team may write to stays so
    when it is replaced. Otherwise they get no more than they have there, and nothing if they cannot enter it.
    """
    entering = stat.S_IXOTH if stat.S_ISDIR(limit) else 0
    allowed = ~(stat.S_IRWXG | stat.S_IRWXO)
    for shift in (0, 3):  # others, and the group
        rights = limit >> shift & stat.S_IRWXO
        if rights & entering == entering:
            allowed |= (stat.S_IRWXO if rights & stat.S_IROTH else rights) << shift
    return allowed
