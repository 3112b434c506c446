"""Removes directory trees."""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Container, Iterable

from ...core import checks, parallel
from ...core.backend import FileStat
from ...core.failures import FailsWith, reporting
from ...core.location import Location
from ...errors import NotEmptyError, NotFoundError, OpError
from .. import basic
from . import walking

_BATCH = 1000  # files, as many as S3 deletes in one request


def once_hidden(directories: Iterable[Location], gone: Container[str]) -> list[Location]:
    """The directories that have the paths of files which have just gone. MinIO lists none while such a file exists."""
    below = (each.child(name) for each in directories for name in basic.list_if_present(each).directories)
    return [directory for directory in below if directory.path in gone]


def _is_outage(error: OpError) -> bool:
    return isinstance(error, ConnectionError | TimeoutError)


class TreeRemoval:
    """Removes all that it can, and counts what it could not. Links are removed, never followed."""

    def __init__(self) -> None:
        self.undeleted_files = 0
        self.undeleted_dirs = 1  # until it has started
        self._first_error: OpError | None = None
        self._counting = threading.Lock()

    def run(self, top: Location, *, file_as_parent_is_missing: bool = False) -> None:
        """Removes a file or a whole directory, and raises the first failure once it has removed all that it can.

        With `file_as_parent_is_missing`, a path below a file is NOT_FOUND. TensorFlow's shipped calls say that, where
        its filesystem interface says otherwise.
        """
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
        """Like `run`, and gives the counts of undeleted files and directories, as the C-style calls do.

        A failure is a `FailsWith` that carries both counts.
        """
        try:
            self.run(top, file_as_parent_is_missing=file_as_parent_is_missing)
        except Exception as error:
            raise FailsWith((self.undeleted_files, self.undeleted_dirs)) from error
        return 0, 0

    def _remove_tree(self, top: Location) -> None:
        """The files go first, in batches across directories, and then the directories, from the deepest level up."""
        levels: dict[int, list[Location]] = collections.defaultdict(list)
        levels[-1] = [] if top.path == "/" else [top]  # a bucket is emptied, never deleted
        batch: dict[Location, FileStat | None] = {}
        listed: set[str] = set()
        for directory, listing, below in walking.descend(top, on_error=self._note_unless_gone):
            place, stats, links = directory.location, listing.stats or {}, set(listing.links)
            below[:] = [name for name in below if name not in links]
            for name in below:
                levels[directory.name_of(name).count("/")].append(place.child(name))
            files = {place.child(name): stats.get(name) for name in (*listing.files, *links)}
            files |= {place.untidy_child(name): stat for name, stat in walking.unnamed_in(place, listing).items()}
            listed.update(file.path for file in files)
            batch |= files
            if len(batch) >= _BATCH:
                self._remove_files(batch)
                batch = {}
        self._remove_files(batch)
        for _, level in sorted(levels.items(), reverse=True):
            parallel.for_each(self._remove_dir, level, parallel.for_requests(top))
        # An object store's directory goes with its last key, and says nothing if one is left.
        if not top.backend.guarantees.real_directories and checks.find(top):
            parents = [top, *(each for depth, level in levels.items() if depth >= 0 for each in level)]
            for hidden in once_hidden(parents, listed):
                self._remove_tree(hidden)
            if not top.is_root and checks.find(top):
                self.undeleted_dirs = max(self.undeleted_dirs, 1)
                self._note(NotEmptyError("the directory is still not empty"))

    def _remove_files(self, files: dict[Location, FileStat | None]) -> None:
        """Deletes files in one batch.

        Where the store takes no batch or refuses this one, each file is tried alone, which gives its own error.
        """
        if not files:
            return
        first, seen = next(iter(files)), {file.path: stat for file, stat in files.items()}
        try:
            if first.backend.delete_files(seen if all(seen.values()) else list(seen)):
                return
        except OpError as error:
            if _is_outage(error):
                self.undeleted_files += len(files)
                raise
        parallel.for_each(lambda file: self._remove_file(file, files[file]), list(files), parallel.for_requests(first))

    def _remove_file(self, file: Location, seen: FileStat | None) -> None:
        try:
            basic.discard(file, seen)
        except OpError as error:
            with self._counting:
                self.undeleted_files += 1
            self._note(error)

    def _remove_dir(self, directory: Location) -> None:
        try:
            with reporting("delete directory", directory), contextlib.suppress(FileNotFoundError):
                directory.backend.remove_dir(directory.path)
        except OpError as error:
            with self._counting:
                self.undeleted_dirs += 1
            self._note(error)

    def _note_unless_gone(self, error: OpError) -> None:
        if not walking.is_passed_over(error):
            self._note(error)

    def _note(self, error: OpError) -> None:
        if _is_outage(error):  # every other request would wait as long
            raise error
        self._first_error = self._first_error or error
