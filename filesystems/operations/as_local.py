"""Implements `as_local`, which gives a file name on the local disk to a library that takes nothing else."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Literal

from ..core import checks, fsync, parallel
from ..core.backend import WriteMode
from ..core.conditions import as_seen
from ..core.failures import described, reporting
from ..core.location import Location
from ..core.paths import PathArg, staging_name
from ..errors import InvalidArgumentError, NotFoundError, OpError
from ..stores.local.disk import LOCAL
from ..streams.writing import WritableFile
from . import basic
from .cache import cached
from .copying.copier import copy_many
from .copying.grouping import checkpoints_among
from .copying.transfer import FileCopy, check_target
from .trees import walking
from .urls.registry import locate, locate_as_system_does

_NO_LIMIT = 1 << 62


def as_local(url: PathArg, mode: Literal["r", "w"] = "r") -> AbstractContextManager[str]:
    """Gives a `with` block a local name, with the same ending, that stands for a file or a directory on any store.

    With "r" it holds a copy, until the block ends; a local path is given as it is. With "w" nothing has that name yet.
    What the block makes under it, or beside it, goes to the store when the block ends, unless that raises.
    """
    location = locate_as_system_does(url)
    if mode not in ("r", "w"):
        raise described(InvalidArgumentError(f"the mode must be 'r' or 'w', not {mode!r}"), "open", location)
    return _for_reading(location) if mode == "r" else _for_writing(location)


@contextlib.contextmanager
def _scratch(beside: Location | None = None) -> Iterator[tuple[Location, contextlib.ExitStack]]:
    """A private directory, and the stack that removes it."""
    import shutil
    import tempfile

    if beside:
        directory = beside.sibling(staging_name(beside.name)).path
        os.mkdir(directory, 0o700)
    else:
        directory = tempfile.mkdtemp(prefix="tensorenv-")
    owner = os.getpid()

    def remove() -> None:
        if owner == os.getpid():  # and not a forked child
            shutil.rmtree(directory, ignore_errors=True)

    with contextlib.ExitStack() as removal:
        removal.callback(remove)
        yield locate(directory), removal


@contextlib.contextmanager
def _for_reading(location: Location) -> Iterator[str]:
    if location.backend is LOCAL:
        yield cached(location.absolute().path)
        return
    with _scratch() as (directory, _):
        yield cached(location.url, directory.path, max_size=_NO_LIMIT)


@contextlib.contextmanager
def _for_writing(location: Location) -> Iterator[str]:
    with contextlib.ExitStack() as stack:
        with reporting("open", location):
            if not location.path or location.is_root:
                raise InvalidArgumentError("it names no file")
            target = location.absolute()
            check_target(target, overwrite=True, directory_ok=True)
            # On a disk the files wait beside their place, so that they need no copy.
            directory, removal = stack.enter_context(_scratch(target if target.backend is LOCAL else None))
        yield directory.child(target.name).path
        try:
            _deliver(directory, target)
        except OpError as error:
            if not basic.is_empty(directory):
                removal.pop_all()
                error.message += f"; what was written is still in {directory}"
            raise


def _deliver(directory: Location, target: Location) -> None:
    """Copies all that the block has made in `directory` to the target's directory.

    A library may add a suffix to the name, or put further files beside it, so all that it made goes.
    """
    made, top = walking.scan(directory), target.parent
    if not (made.files or made.directories):
        raise described(NotFoundError("the block has made nothing under its local name"), "write", target)
    for name in made.directories:
        basic.create_dirs(top.child(name), like=directory.child(name))

    def copy_of(name: str) -> FileCopy:
        place = top.child(name)
        with reporting("write", place):
            return _copy_of(directory.child(name), place)

    copies = dict(zip(made.files, parallel.mapped(copy_of, list(made.files), parallel.for_requests(top)), strict=True))
    checkpoints = []
    if len(copies) > 1:  # so they may be one checkpoint, which replaces the old one as a whole
        folders = {"": top} | {f"{name}/": top.child(name) for name in made.directories}
        present = [way + name for way, folder in folders.items() for name in basic.list_if_present(folder).files]
        checkpoints = checkpoints_among(copies, copies, copies, top, present)
    grouped = {name for checkpoint in checkpoints for name in checkpoint.files}
    copy_many({name: copy for name, copy in copies.items() if name not in grouped}, checkpoints)
    fsync.sync_dir(top)


def _copy_of(made: Location, target: Location) -> FileCopy:
    """Describes the copy of a file that the block has made. On one disk it may be a hard link."""
    target = target.following_links()
    old = check_target(target, overwrite=True)
    if target.backend is LOCAL:  # a link, unlike a copy, is not synced as it is made
        with contextlib.suppress(PermissionError), WritableFile(made, WriteMode.UPDATE) as file:
            file.sync()
    copy = FileCopy(made, target, checks.require(made), as_seen(old), limits=[target] if old else [])
    return copy._replace(may_link=True, may_replace_any=True)
