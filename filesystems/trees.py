"""Walking and removing directory trees."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from . import checks, operations
from .errors import FailedPreconditionError, NotFoundError, OpError
from .failures import described, reporting
from .location import Location
from .paths import child_url

WalkRow = tuple[str, list[str], list[str]]


def walk(
    top: Location, spelling: str, topdown: bool = True, onerror: Callable[[OpError], object] | None = None
) -> Iterator[WalkRow]:
    """Like `os.walk`, following links. Rows extend `spelling`, the user's way of writing `top`.

    Without `onerror`, what is missing or not a directory is passed over, and any other failure raises.
    """
    pending: list[tuple[Location, str] | WalkRow] = [(top, spelling)]
    while pending:
        item = pending.pop()
        if len(item) == 3:
            yield item
            continue
        location, url = item
        try:
            listing = operations.list_dir(location)
        except OpError as error:
            if onerror is not None:
                onerror(error)
            elif not isinstance(error, NotFoundError | NotADirectoryError):
                raise
            continue
        row = (url, list(listing.directories), list(listing.files))
        if topdown:
            yield row
        else:
            pending.append(row)
        pending += [(location.child(name), child_url(url, name)) for name in reversed(row[1])]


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
            if found and found.is_directory:
                self._remove_tree(top)
            else:
                self._remove_files([top])
            if self._first_error:
                raise self._first_error

    def _remove_tree(self, top: Location) -> None:
        directories = [top]
        for directory in directories:
            try:
                listing = operations.list_if_present(directory)
            except OpError as error:
                self._note(error)
                continue
            self._remove_files([directory.child(name) for name in (*listing.files, *listing.links)])
            directories += [directory.child(name) for name in listing.directories if name not in listing.links]
        if top.head and top.is_root:  # a bucket is emptied, never deleted
            del directories[0]
        for directory in reversed(directories):
            try:
                with contextlib.suppress(FileNotFoundError):
                    directory.backend.remove_dir(directory.path)
            except Exception as error:
                self.undeleted_dirs += 1
                self._note(described(error, "delete directory", directory))
        # An object store's directory goes with its last key, and says nothing if one is left.
        if not top.backend.guarantees.real_directories and not top.is_root and checks.find(top):
            self.undeleted_dirs = max(self.undeleted_dirs, 1)
            self._note(FailedPreconditionError("the directory is still not empty"))

    def _remove_files(self, files: list[Location]) -> None:
        try:
            if files and files[0].backend.delete_files(file.path for file in files):
                return
        except OpError as error:
            if isinstance(error, ConnectionError | TimeoutError):
                self.undeleted_files += len(files)
                raise
        for file in files:
            try:
                operations.discard(file)
            except OpError as error:
                self.undeleted_files += 1
                self._note(error)

    def _note(self, error: OpError) -> None:
        if isinstance(error, ConnectionError | TimeoutError):  # every other request would wait as long
            raise error
        self._first_error = self._first_error or error
