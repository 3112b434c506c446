"""Removing directory trees."""

from __future__ import annotations

import contextlib
from collections.abc import Container, Iterable

from ..core import checks
from ..core.backend import FileStat
from ..core.failures import FailsWith, described, reporting
from ..core.location import Location
from ..errors import FailedPreconditionError, NotFoundError, OpError
from . import basic


def once_hidden(directories: Iterable[Location], gone: Container[str]) -> list[Location]:
    """The directories that have the paths of files which have just gone. MinIO lists none while such a file exists."""
    below = (each.child(name) for each in directories for name in basic.list_if_present(each).directories)
    return [directory for directory in below if directory.path in gone]


class TreeRemoval:
    """Removes all that it can, and counts what it could not. Links are removed, never followed."""

    def __init__(self) -> None:
        self.undeleted_files = 0
        self.undeleted_dirs = 1  # until it has started
        self._first_error: OpError | None = None

    def run(self, top: Location, *, file_as_parent_is_missing: bool = False) -> None:
        """TensorFlow's shipped calls say NOT_FOUND below a file, where its filesystem interface says otherwise."""
        with reporting("delete", top):
            top.require_writable()
            try:
                found = None if top.backend.is_link(top.path) else checks.require(top)
            except NotADirectoryError as error:
                if file_as_parent_is_missing:
                    raise NotFoundError("no such file or directory") from error
                raise
            self.undeleted_dirs = 0
            if not (found and found.is_directory):
                self._remove_files({top: found})
            if found and (found.is_directory or checks.is_also_directory(top)):
                self._remove_tree(top)
            if self._first_error:
                raise self._first_error

    def run_counting(self, top: Location, *, file_as_parent_is_missing: bool = False) -> tuple[int, int]:
        """For the C-style calls, which give both counts on failure too."""
        try:
            self.run(top, file_as_parent_is_missing=file_as_parent_is_missing)
        except Exception as error:
            raise FailsWith((self.undeleted_files, self.undeleted_dirs)) from error
        return 0, 0

    def _remove_tree(self, top: Location) -> None:
        directories, files = [top], set[str]()
        for directory in directories:
            try:
                listing = basic.list_if_present(directory)
            except OpError as error:
                self._note(error)
                continue
            stats = listing.stats or {}
            files.update(directory.child(name).path for name in listing.files)
            self._remove_files({directory.child(name): stats.get(name) for name in (*listing.files, *listing.links)})
            if listing.has_unnamed:
                unnamed = directory.backend.unnamed_files(directory.path)
                self._remove_files({directory.untidy_child(name): stat for name, stat in unnamed.items()})
            directories += [directory.child(name) for name in listing.directories if name not in listing.links]
        for directory in reversed(directories[top.path == "/" :]):  # a bucket is emptied, never deleted
            try:
                with contextlib.suppress(FileNotFoundError):
                    directory.backend.remove_dir(directory.path)
            except Exception as error:
                self.undeleted_dirs += 1
                self._note(described(error, "delete directory", directory))
        # An object store's directory goes with its last key, and says nothing if one is left.
        if not top.backend.guarantees.real_directories and checks.find(top):
            for hidden in once_hidden(directories, files):
                self._remove_tree(hidden)
            if not top.is_root and checks.find(top):
                self.undeleted_dirs = max(self.undeleted_dirs, 1)
                self._note(FailedPreconditionError("the directory is still not empty"))

    def _remove_files(self, files: dict[Location, FileStat | None]) -> None:
        seen = {file.path: stat for file, stat in files.items()}
        try:
            if files and next(iter(files)).backend.delete_files(seen if all(seen.values()) else list(seen)):
                return
        except OpError as error:
            if isinstance(error, ConnectionError | TimeoutError):
                self.undeleted_files += len(files)
                raise
        for file, stat in files.items():
            try:
                basic.discard(file, stat)
            except OpError as error:
                self.undeleted_files += 1
                self._note(error)

    def _note(self, error: OpError) -> None:
        if isinstance(error, ConnectionError | TimeoutError):  # every other request would wait as long
            raise error
        self._first_error = self._first_error or error
