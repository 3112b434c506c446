"""Carries out the operations on one path, with the status codes of TensorFlow's filesystem interface."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Sequence

from ..core import checks, lifecycle
from ..core.backend import Backend, FileStat, Listing
from ..core.failures import reporting
from ..core.location import Location
from ..errors import (
    AbortedError,
    AlreadyExistsError,
    FailedPreconditionError,
    NotDirectoryError,
    NotEmptyError,
    NotFoundError,
    OpError,
    UnseenError,
)


def stat(location: Location) -> FileStat:
    """Gives the size, time and version of a file or a directory, following links. Raises NOT_FOUND if it is missing."""
    with reporting("stat", location):
        return checks.require(location)


def find(location: Location) -> FileStat | None:
    """Like `stat`, with None for a path that is not there. An outage or a denial still raises."""
    with reporting("stat", location):
        return checks.find(location)


def is_directory(location: Location) -> bool:
    """Whether a path is a directory; False if it is missing."""
    with reporting("stat", location):
        return location.backend.is_directory(location.path)


def file_size(location: Location) -> int:
    """Gives a file's length in bytes. It refuses a directory."""
    with reporting("stat", location):
        return checks.require_file(location).length


def list_dir(location: Location, prefix: str = "") -> Listing:
    """Lists one level of a directory. It may leave out names that do not start with `prefix`."""
    with reporting("list", location), checks.expecting(location, directory=True):
        return location.backend.list_dir(location.path, prefix)


def list_if_present(location: Location, prefix: str = "") -> Listing:
    """Like `list_dir`, but what is not a directory is empty."""
    with reporting("list", location):
        try:
            return location.backend.list_dir(location.path, prefix)
        except (FileNotFoundError, NotADirectoryError):
            return Listing((), ())


def list_if_few(location: Location, prefix: str = "") -> Listing | None:
    """Like `list_if_present`, with None where there are too many names to list quickly."""
    with reporting("list", location):
        try:
            return location.backend.list_few(location.path, prefix)
        except (FileNotFoundError, NotADirectoryError):
            return Listing((), ())


def children(location: Location) -> list[str]:
    """Gives the names of a directory's subdirectories and files, each once."""
    listing = list_dir(location)
    return list(dict.fromkeys([*listing.directories, *listing.files]))  # an object store can have `a` and `a/`


def is_empty(directory: Location) -> bool:
    """Whether a directory holds nothing, not even a key that no path can name."""
    listing = list_dir(directory)
    return not (listing.files or listing.directories or listing.has_unnamed)


def create_dir(location: Location) -> None:
    """Makes one directory. Raises ALREADY_EXISTS if anything has that name."""
    with reporting("create directory", location):
        location.require_writable()
        if not location.path:
            raise AlreadyExistsError("the empty path is the working directory")
        if not location.backend.guarantees.precise_errors:
            if checks.find_in_way(location):
                raise AlreadyExistsError("the path exists")
            checks.require_parent(location)
        _make_one(location)


def _make_one(location: Location, like: str | None = None, limits: Sequence[str] = ()) -> None:
    if location.is_root:
        if checks.find(location):
            raise AlreadyExistsError("the path exists")
        raise NotFoundError("no such bucket" if location.is_remote else "no such drive or share")
    location.backend.make_limited_dir(location.path, like, limits)


def missing_directories(location: Location) -> list[Location]:
    """Gives a directory and its parents, innermost first, up to one that exists or that we may not look at."""
    missing = []
    try:
        while location.path and (found := checks.find(location)) is None:
            missing.append(location)
            if location.is_root:
                return missing
            location = location.parent
    except UnseenError:
        if location.is_root and not missing:
            raise
        return missing or [location]
    if location.path and found and not found.is_directory:
        raise NotDirectoryError(f"{location} is a file, not a directory")
    return missing


def create_dirs(location: Location, *, like: Location | None = None, limits: Sequence[Location] = ()) -> None:
    """Makes a directory and its missing parents, but never a bucket.

    On one store, the directory gets the permissions of `like`, and lets in nobody whom one of `limits` keeps out.
    """
    with reporting("create directory", location):
        location.require_writable()
        like_path = like.path if like and like.backend is location.backend else None
        for directory in reversed(missing_directories(location)):
            try:
                if directory is location:
                    _make_one(directory, like_path, location.paths_on_store(limits))
                else:
                    _make_one(directory)
            except OSError as error:
                if isinstance(error, PermissionError) and not checks.find_in_way(directory):
                    raise
                if not directory.backend.is_directory(directory.path):  # else another process was quicker
                    checks.explain_link(directory)
                    raise


def limit_permissions(location: Location, limits: Sequence[Location]) -> None:
    """Shuts out of a file or a directory whoever one of `limits`, on the same store, keeps out."""
    with reporting("change the mode of", location):
        if paths := location.paths_on_store(limits):
            location.backend.limit_permissions(location.path, paths)


def delete_file(location: Location) -> None:
    """Deletes a file, or a link itself. It refuses a directory, and raises NOT_FOUND if nothing is there."""
    with reporting("delete", location):
        location.require_writable()
        if location.backend.guarantees.precise_errors or location.backend.is_link(location.path):
            location.backend.delete_file(location.path)
        else:
            seen = checks.require_file(location)
            try:
                location.backend.delete_version(location.path, seen)
            except AbortedError:
                if checks.find(location) == seen:  # else it is as if the other writer had come just after us
                    raise


def discard(location: Location, seen: FileStat | None = None) -> None:
    """Deletes a file that may be gone already, in one request. Where the store can, only the version `seen`."""
    with reporting("delete", location), contextlib.suppress(FileNotFoundError):
        if seen is None:
            location.backend.delete_file(location.path)
        else:
            location.backend.delete_version(location.path, seen)


def delete_dir(location: Location) -> None:
    """Removes an empty directory, but never a bucket or a root."""
    with reporting("delete directory", location):
        location.require_writable()
        if not location.backend.guarantees.precise_errors:
            if not is_empty(location):
                raise NotEmptyError("the directory is not empty")
            if location.is_root:
                raise FailedPreconditionError("a bucket or a root cannot be deleted")
        location.backend.remove_dir(location.path)


_connected: weakref.WeakValueDictionary[int, Backend] = weakref.WeakValueDictionary()
lifecycle.after_fork(_connected.clear)


def connect(location: Location) -> None:
    """Makes a first request of a remote store now, for work that may outlast the main thread.

    A first request starts threads, which early releases of Python 3.12 refuse once the main thread has ended.
    """
    if location.is_remote and id(location.backend) not in _connected:
        with contextlib.suppress(OpError):
            is_directory(location)
        _connected[id(location.backend)] = location.backend


def link(source: Location, target: Location) -> bool:
    """Gives a file a second name. False if that is taken, or the store has no hard links."""
    with reporting("link", source, target), contextlib.suppress(FileExistsError):
        return target.backend.link(source.path, target.path)
    return False


def is_link(location: Location) -> bool:
    """Whether the path itself is a symbolic link."""
    with reporting("stat", location):
        return location.backend.is_link(location.path)
