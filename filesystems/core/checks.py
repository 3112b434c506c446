"""Gives every store the status codes of a POSIX disk, by checking what its own primitives may not."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from ..errors import (
    AlreadyExistsError,
    IsDirectoryError,
    NotDirectoryError,
    NotFoundError,
    PermissionDeniedError,
    UnknownError,
    UnseenError,
)
from .backend import FileStat
from .failures import classify
from .location import Location


def find(location: Location) -> FileStat | None:
    """Gives the stat of a path, or None if the store says that nothing is there."""
    try:
        return location.backend.stat(location.path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def find_in_way(location: Location) -> FileStat | None:
    """Like `find`, but also None if the credentials may not look.

    It is for use before a write, which needs no right to look: its own condition, or its own denial, has the last word.
    """
    with contextlib.suppress(UnseenError):
        return find(location)
    return None


def require_absent(location: Location) -> None:
    """Raises ALREADY_EXISTS if something can be seen at the path."""
    if find_in_way(location):
        raise AlreadyExistsError("the file exists")


def is_also_directory(file: Location) -> bool:
    """Whether a directory has the same name as this file. An object store can have both `a` and `a/`."""
    with contextlib.suppress(UnseenError):
        return not file.backend.guarantees.real_directories and file.backend.is_directory(file.path)
    return False


def parent_exists(location: Location) -> bool:
    """Whether the path's directory exists.

    Gives FAILED_PRECONDITION if the nearest ancestor that exists, and that the credentials reach, is a file.
    """
    ancestor = location.parent
    with contextlib.suppress(UnseenError):
        while not ancestor.is_root and not location.backend.is_directory(ancestor.path):
            if found := find(ancestor):
                if found.is_directory:  # another writer has just made it
                    break
                raise NotDirectoryError(f"{ancestor} is a file, not a directory")
            ancestor = ancestor.parent
    return ancestor.path == location.parent.path


def explain_link(location: Location) -> None:
    """Gives NOT_FOUND, in those words, if what is missing is the target of a link on the way to `location`."""
    backend, place = location.backend, location
    while not place.is_root:
        if backend.is_link(place.path) and find(place) is None:
            which, target = "it" if place is location else place, backend.real_path(place.path)
            raise NotFoundError(f"{which} is a link to {target if target != place.path else 'a path'}, which is gone")
        if not backend.guarantees.precise_errors:  # each further look would be a request
            return
        place = place.parent


def require(location: Location) -> FileStat:
    """Gives the stat of a path. Raises NOT_FOUND if it is missing, or FAILED_PRECONDITION if it lies below a file."""
    try:
        return location.backend.stat(location.path)
    except FileNotFoundError as error:
        explain_link(location)
        if location.backend.guarantees.precise_errors:
            raise
        parent_exists(location)
        raise NotFoundError("no such file or directory") from error


def require_file(location: Location, role: str = "path") -> FileStat:
    """Like `require`, and refuses a directory. `role` is what the message calls the path."""
    found = require(location)
    if found.is_directory:
        raise IsDirectoryError(f"{role} is a directory")
    return found


def require_directory(location: Location) -> None:
    """Raises unless the path is a directory."""
    if not require(location).is_directory:
        raise NotDirectoryError("path is a file, not a directory")


def require_parent(location: Location) -> None:
    """Refuses a path below a file, or in a missing directory where directories are real.

    A store with `precise_errors` is not asked, since its own primitives refuse those.
    """
    guarantees = location.backend.guarantees
    if not guarantees.precise_errors and not parent_exists(location) and guarantees.real_directories:
        raise NotFoundError(f"the directory {location.parent} does not exist")


def for_new_file(location: Location) -> list[Callable[[], None]]:
    """Gives the checks that a file can be made at this path, as calls that can share a round trip."""
    location.require_writable()
    if not location.path:
        raise NotFoundError("the path is empty")

    # Credentials may allow writing and not listing; if they allow neither, the write says so.
    def require_no_directory() -> None:
        with contextlib.suppress(PermissionDeniedError):
            if location.backend.is_directory(location.path):
                raise IsDirectoryError("target path is a directory")

    def require_a_parent() -> None:
        with contextlib.suppress(PermissionDeniedError):
            require_parent(location)

    return [require_no_directory, require_a_parent]


@contextlib.contextmanager
def expecting(location: Location, *, directory: bool) -> Iterator[None]:
    """Makes a vague failure of the block precise, by asking whether the path is the expected kind of thing.

    It asks only after the block has failed, so that success costs no extra request.
    """
    try:
        yield
    except Exception as error:
        if isinstance(error, FileNotFoundError):
            explain_link(location)
        if not location.backend.guarantees.precise_errors and isinstance(classify(error), NotFoundError | UnknownError):
            with contextlib.suppress(NotFoundError):  # the backend's own words for that may say more
                if directory:
                    require_directory(location)
                else:
                    require_file(location)
        raise
