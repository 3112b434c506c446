"""Implements `scandir`, which gives a directory's entries with what its listing says of each."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator
from typing import NoReturn, Self

from ...core.backend import DIRECTORY, FileStat
from ...core.failures import reporting
from ...core.lifecycle import Closing
from ...core.location import Location
from ...core.paths import OwnPath, PathArg, as_text, child_url
from ...core.redaction import without_credentials
from ...errors import OpError
from ...stores.local.disk import LOCAL
from .. import basic
from ..urls.registry import locate
from . import walking


class DirEntry(OwnPath):
    """A file or a directory that `scandir` has found, with its `name`, and its `path` below the one that was given.

    Its methods follow links, and answer from the listing. What that lacks is asked for once, at the first call.
    """

    __slots__ = ("_is_directory", "_is_link", "_location", "_stat", "name", "path")

    def __init__(
        self, directory: walking.Directory, name: str, is_directory: bool, is_link: bool | None, stat: FileStat | None
    ) -> None:
        self.name = name
        self.path = child_url(directory.url, name, directory.location.syntax)
        self._location = directory.location.child(name)
        self._is_directory = is_directory
        self._is_link = is_link
        self._stat = stat

    def is_dir(self) -> bool:
        """Whether it is a directory, or a link to one."""
        return self._is_directory

    def is_file(self) -> bool:
        """Whether it is a file.

        False also for a link that leads nowhere, and on a local disk for a pipe or a device.
        """
        if self._is_directory:
            return False
        if self._location.backend is LOCAL:
            return os.path.isfile(self._location.path)
        if self._stat is None and self.is_symlink():
            self._stat = basic.find(self._location)
            return self._stat is not None
        return True

    def is_symlink(self) -> bool:
        """Whether it is a symbolic link."""
        if self._is_link is None:
            self._is_link = basic.is_link(self._location)
        return self._is_link

    def stat(self) -> FileStat:
        """Its size, time and version, as `gfile.stat` gives them."""
        if self._stat is None:
            self._stat = basic.stat(self._location)
        return self._stat

    def _as_url(self) -> str:
        return self.path

    def __fspath__(self) -> str:
        if self._location.backend is not LOCAL:
            # Not one of our errors: `os.path.exists` takes an OSError or a ValueError for a no.
            raise TypeError(f"{self._location} is not on a local disk: give it to filesystems.open or as_local")
        return self._location.path if self._location.head else self.path

    def __repr__(self) -> str:
        return f"<DirEntry {without_credentials(self.path)!r}>"

    def __reduce__(self) -> NoReturn:
        # Its location would take the store's credentials along.
        raise TypeError("a DirEntry cannot be pickled: send its path and its stat()")


class Entries(Closing, Iterator[DirEntry]):
    """What `scandir` gives: an iterator, which `close` or the end of a `with` block ends."""

    def __init__(self, entries: Iterator[DirEntry]) -> None:
        self._entries = entries

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> DirEntry:
        return next(self._entries)

    def close(self) -> None:
        self._entries = iter(())


def _levels(top: Location, spelling: str, recursive: bool) -> Iterator[list[DirEntry]]:
    """The entries of each directory. The first is the top, which must exist; one below it may have gone since."""
    has_listed_top = False

    def raise_unless_gone(error: OpError) -> None:
        if not (has_listed_top and walking.is_passed_over(error)):
            raise error

    depth = None if recursive else 1
    walked = walking.descend(top, spelling, follows=walking.never, on_error=raise_unless_gone, depth=depth)
    # Only a real directory has a time of its own, which no listing brings.
    of_directory = None if top.backend.guarantees.real_directories else DIRECTORY
    for directory, listing, below in walked:
        has_listed_top = True
        if recursive:
            with reporting("list", directory.location):
                walking.refuse_unnamed(directory.location, walking.unnamed_in(directory.location, listing))
        below.sort()
        stats, links = listing.stats or {}, set(listing.links)  # the walker has put those among the files
        entries = [DirEntry(directory, name, True, False, of_directory) for name in listing.directories]
        for name in listing.files:
            is_link = name in links
            entries.append(DirEntry(directory, name, is_link, is_link or None, stats.get(name)))
        yield sorted(entries, key=lambda entry: entry.name)


def scandir(url: PathArg, recursive: bool = False) -> Entries:
    """Iterates over a directory's entries, as `os.scandir` does, with the sizes, times and versions of its listing.

    Each directory's entries come sorted by name. With `recursive`, those of the directories below it follow, though
    not through a link; on an object store that is one flat listing. A key that no path names, such as `d//a`, is then
    FAILED_PRECONDITION.
    """
    top = locate(url)
    levels = _levels(top.at_one_commit() if recursive else top, as_text(url), recursive)
    first = next(levels)  # so that the call itself fails, as `os.scandir` does
    return Entries(itertools.chain(first, itertools.chain.from_iterable(levels)))
