"""Stands in for `tf.io.gfile`, with the same functions and argument names, on local disk and any fsspec store."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from .core.backend import FileStat
from .core.exports import publish_classes
from .core.paths import (
    PathArg,
    as_text,
    child_url,
    fspath,
    is_path,
    options_of,
    split_chain,
    split_scheme,
    with_options,
)
from .errors import (
    AlreadyExistsError,
    InvalidArgumentError,
    NotFoundError,
    OpError,
    UnimplementedError,
)
from .operations import basic
from .operations.copying import renaming, transfer
from .operations.opening.gfile_object import GFile
from .operations.trees import globbing, removal, walking
from .operations.urls.registry import locate, registered_schemes
from .stores.local.disk import LOCAL
from .stores.local.platforms import SYNTAX

__all__ = [
    "GFile",
    "copy",
    "exists",
    "get_registered_schemes",
    "glob",
    "isdir",
    "join",
    "listdir",
    "makedirs",
    "mkdir",
    "remove",
    "rename",
    "rmtree",
    "stat",
    "walk",
]


def _find(path: PathArg) -> FileStat | None:
    location = locate(path)
    try:
        return basic.find(location)
    except InvalidArgumentError:
        if location.is_remote:
            raise
        return None  # a name that is too long for the disk


def exists(path: PathArg) -> bool:
    """Whether a file or a directory exists. False only if the store says so: an outage or a denial raises."""
    return _find(path) is not None


def isdir(path: PathArg) -> bool:
    """Whether a path is a directory.

    False only if the store says so, or if there is no such scheme: an outage or a denial raises.
    """
    try:
        found = _find(path)
    except UnimplementedError as error:
        if isinstance(error.__cause__, ImportError):
            raise
        return False
    return found is not None and found.is_directory


def stat(path: PathArg) -> FileStat:
    """Gives the `length`, `mtime_nsec`, `is_directory` and `version` of a file or a directory, following links."""
    if type(path) is str and ":" not in path and ".." not in path:  # needs no tidying, which costs as much as the call
        try:
            return LOCAL.stat(path)
        except (OSError, ValueError):
            pass
    return basic.stat(locate(path))


def listdir(path: PathArg) -> list[str]:
    """Gives the names in a directory, in any order. Raises NOT_FOUND if it is missing, or is a file."""
    try:
        location = locate(path)
    except UnimplementedError as error:
        if isinstance(error.__cause__, ImportError):
            raise
        raise NotFoundError(error.message) from error
    try:
        return basic.children(location)
    except NotADirectoryError as error:
        raise NotFoundError(str(error)) from error


def mkdir(path: PathArg) -> None:
    """Makes one directory, unless it exists."""
    location = locate(path)
    try:
        basic.create_dir(location)
    except AlreadyExistsError:
        if location.path and not isdir(path):
            raise


def makedirs(path: PathArg) -> None:
    """Makes a directory and its missing parents, but never a bucket."""
    basic.create_dirs(locate(path))


def remove(path: PathArg) -> None:
    """Deletes one file, or a link itself. For a directory, use `rmtree`."""
    basic.delete_file(locate(path))


def rmtree(path: PathArg) -> None:
    """Removes a file or a whole directory. Links are removed, never followed."""
    removal.TreeRemoval().run(locate(path), file_as_parent_is_missing=True)


def copy(src: PathArg, dst: PathArg, overwrite: bool = False) -> None:
    """Copies one file, between any two stores. The target appears whole or not at all."""
    transfer.copy_file(locate(src), locate(dst), overwrite=overwrite)


def rename(src: PathArg, dst: PathArg, overwrite: bool = False) -> None:
    """Moves a file or a directory, between any two stores. The source goes only once the target is complete."""
    renaming.rename(locate(src), locate(dst), overwrite=overwrite, directories=True)


def glob(pattern: PathArg | Iterable[PathArg], *, recursive: bool = False) -> list[str]:
    """Gives the paths that match a pattern, or each of several. Only `**` crosses a `/`, and only with `recursive`."""
    patterns: Any = [pattern] if is_path(pattern) else pattern
    return [path for each in patterns for path in globbing.glob(as_text(each), recursive)]


def walk(
    top: PathArg, topdown: bool = True, onerror: Callable[[OpError], object] | None = None
) -> Iterator[tuple[str, list[str], list[str]]]:
    """Yields (directory, subdirectory names, file names), as `os.walk` does when it follows links."""
    return walking.walk(locate(top), as_text(top), topdown, onerror)


def join(path: PathArg, *paths: PathArg) -> Any:
    """Joins the parts of a path with `/`, or on Windows with `\\` if a local path has one. Bytes give bytes."""
    first, *rest = map(fspath, (path, *paths))
    chain = split_chain(first) if isinstance(first, str) else None
    if chain and chain.is_archive and rest:
        return child_url(first, posixpath.join(*rest))
    if chain or split_scheme(os.fsdecode(first))[0]:
        return with_options(posixpath.join(first, *rest), options_of(first))
    joined = SYNTAX.module.join(first, *rest)
    text = SYNTAX.spelled_like("".join(map(os.fsdecode, (first, *rest))), os.fsdecode(joined))
    return text if isinstance(joined, str) else os.fsencode(text)


def get_registered_schemes() -> list[str]:
    """Gives every scheme that we or fsspec know, including those whose driver is not installed."""
    import fsspec

    return sorted({"", "file", "ram", *fsspec.available_protocols(), *registered_schemes()})


publish_classes(__name__)
