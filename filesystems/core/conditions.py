"""Defines the preconditions of a write: that its name has any file or none, no file, or one version of the file."""

from __future__ import annotations

import enum
from typing import Final, NamedTuple, TypeAlias

from .backend import FileStat


class _Unversioned(enum.Enum):
    ANY = "any"
    ABSENT = "absent"


ANY: Final = _Unversioned.ANY
ABSENT: Final = _Unversioned.ABSENT
# A write that needs ABSENT fails with ALREADY_EXISTS, and one that needs a version with ABORTED.
Condition: TypeAlias = _Unversioned | FileStat


def as_seen(found: FileStat | None) -> Condition:
    """The condition that nothing has changed since a look which gave `found`."""
    return found or ABSENT


def if_allowed(overwrite: bool) -> Condition:
    """The condition that a user's `overwrite=` stands for."""
    return ANY if overwrite else ABSENT


def version_in(condition: Condition) -> FileStat | None:
    """The version that a condition names, if it names one."""
    return condition if isinstance(condition, FileStat) else None


class DiskVersion(NamedTuple):
    """The version of a file on a disk, where it can be written in place, and its number is soon used again."""

    number: int  # of its inode
    mtime_nsec: int
    length: int


def is_same_file(first: FileStat, second: FileStat) -> bool:
    """Whether two looks at one name have found the same file, though it may have been written in place since."""
    if isinstance(first.version, DiskVersion) and isinstance(second.version, DiskVersion):
        return first.version.number == second.version.number
    return first.version == second.version
