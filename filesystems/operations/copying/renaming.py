"""Renames a file or a tree, inside one store or between two."""

from __future__ import annotations

import contextlib

from ...core import checks, fsync, parallel
from ...core.backend import FileStat
from ...core.conditions import if_allowed
from ...core.failures import reporting
from ...core.location import Location
from ...core.locks import LEASE_SECONDS, LockFile
from ...core.logs import logger
from ...core.progress import SILENT
from ...errors import (
    AbortedError,
    AlreadyExistsError,
    FailedPreconditionError,
    InvalidArgumentError,
    IsDirectoryError,
    NotDirectoryError,
    NotEmptyError,
    PermissionDeniedError,
)
from .. import basic, identity, layouts
from ..trees import removal, walking
from . import copier, transfer
from .transfer import FileCopy

_log = logger(__name__)
_MOST_WAITS = 4


def rename(source: Location, target: Location, *, overwrite: bool = True, directories: bool = False) -> None:
    """Moves a file, or with `directories` also a directory, by the store's own rename or else by copy and delete.

    Where the store cannot rename, the source goes only once the target is complete and durable.
    """
    with reporting("rename", source, target):
        source.require_writable()
        existing = transfer.check_target(target, overwrite, directory_ok=directories)
        is_link = source.backend.is_link(source.path)
        is_directory = not is_link and checks.require(source).is_directory
        if is_directory and not directories:
            raise IsDirectoryError("source path is a directory")
        if not (is_directory or is_link) and checks.is_also_directory(source):
            raise FailedPreconditionError("source path is both a file and a directory; copy the file, and remove it")
        if existing and _is_onto_itself(source, target, is_link):
            # A disk's own rename is safe, and may change a name's case. But it would put a link over its file.
            is_a_disk = source.backend is target.backend and source.backend.guarantees.precise_errors
            if is_a_disk and not (is_link or (is_directory and target.backend.is_link(target.path))):
                source.backend.rename(source.path, target.path, True)
            return
        if is_directory:
            _rename_directory(source, target, existing)
        elif existing and existing.is_directory:
            raise IsDirectoryError("target path is a directory")
        elif not (source.backend is target.backend and source.backend.rename(source.path, target.path, overwrite)):
            _move_by_copy(source, target, existing, overwrite)


def _is_onto_itself(source: Location, target: Location, is_link: bool) -> bool:
    if is_link and target.backend.is_link(target.path):  # two links to one file are still two links
        return source.name == target.name and identity.is_same(source.parent, target.parent)
    return identity.is_same(source, target)


def _for_move(source: Location, target: Location, seen: FileStat, overwrite: bool) -> FileCopy:
    """Describes the copy that moves a file. Within one store, a file that moves keeps its permissions."""
    like = source if source.backend is target.backend else None
    return FileCopy(source, target, seen, if_allowed(overwrite), like)


def remove_moved(source: Location, seen: FileStat) -> None:
    """Deletes a file whose version `seen` has been copied. If it has been written to since, it stays."""
    if not source.backend.is_link(source.path) and checks.find(source) not in (seen, None):
        raise AbortedError(f"{source} changed while it was being moved, so it is still there")
    basic.discard(source, seen)


def _move_by_copy(source: Location, target: Location, existing: FileStat | None, overwrite: bool) -> None:
    _log.info("moving %s to %s by copy and delete", source, target)
    seen = checks.require_file(source, "source path")
    made = transfer.send(_for_move(source, target, seen, overwrite))
    fsync.sync_dir(target.parent)
    try:
        remove_moved(source, seen)
    except PermissionDeniedError:
        if not existing:
            transfer.take_back(target, made)
        raise
    if checks.is_also_directory(source):
        _move_once_hidden(source, target, seen)


def _move_once_hidden(source: Location, target: Location, moved: FileStat) -> None:
    """Moves a directory that showed only when the file of the same name had moved."""
    if moved.length:
        raise FailedPreconditionError(f"{source} was also a directory: the file has moved, and that is still there")
    basic.discard(target)  # it was only the directory's marker
    _move_tree_by_copy(source, target, target_exists=False)


def _rename_directory(source: Location, target: Location, existing: FileStat | None) -> None:
    if identity.is_inside(target, source):
        raise InvalidArgumentError("a directory cannot move into itself")
    if existing and not existing.is_directory:
        raise NotDirectoryError("target path is a file")
    if existing and not basic.is_empty(target):
        raise NotEmptyError("target path is a directory that is not empty")
    backend = source.backend
    renames_directories = backend is target.backend and backend.guarantees.real_directories
    if not (renames_directories and backend.rename(source.path, target.path, existing is not None)):
        _move_tree_by_copy(source, target, existing is not None)


def _scan_for_move(source: Location, target: Location) -> walking.Tree:
    """Lists a tree, and refuses it if it holds something that a copy cannot move.

    Keys such as `d//a` can move only within their store. Something on the way might resolve dots, so those stay.
    """
    tree = walking.scan(source, walking.never, with_unnamed=True)
    if tree.links:
        raise FailedPreconditionError(f"{source.child(tree.links[0])} is a link, which cannot move between stores")
    for name in filter(walking.is_unnamed, tree.files):
        has_dots = any(segment in (".", "..") for segment in name.split("/"))
        if source.backend is not target.backend or has_dots:
            walking.refuse_unnamed(source, [name])
    return tree


def _scan_between_saves(source: Location, target: Location) -> walking.Tree:
    """Lists a tree once no save is under way in it, since that save's shards would move and its record stay."""
    waited_for: set[str] = set()  # a journal that is still there afterwards is a crashed writer's
    for _ in range(_MOST_WAITS):
        tree = _scan_for_move(source, target)
        claims = {name for name in tree.files if layouts.claimed_name(layouts.base_name(name))}
        # A journal is named as its lock, with a dash and a token. Only one whose lock exists may have a live writer.
        journals = {name for name in claims - waited_for if name.rpartition("-")[0] in claims}
        if not journals:
            return tree
        for name in {journal.rpartition("-")[0] for journal in journals}:
            lock_file = LockFile(source.child(name))
            try:
                lock_file.take(2 * LEASE_SECONDS)
            finally:
                lock_file.lock.release(leave_file=lock_file.lock.was_abandoned)
        waited_for |= journals
    raise AbortedError("checkpoints keep being saved in it, so nothing has moved")


def _move_tree_by_copy(source: Location, target: Location, target_exists: bool) -> None:
    """Copies a tree, checks that no file of it has changed meanwhile, and then deletes it.

    Only what is listed at the start gets deleted, so a file that arrives meanwhile is not lost.
    """
    _log.info("moving the files of %s to %s by copy and delete", source, target)
    tree = _scan_between_saves(source, target)
    directories = {"": source} | {name: source.child(name) for name in tree.directories}
    copies = {}
    for name, seen in tree.files.items():
        old, new = (top.untidy_child(name) if walking.is_unnamed(name) else top.child(name) for top in (source, target))
        is_marker = name.endswith("/") or not name  # one that holds bytes replaces the new directory's own
        copies[name] = _for_move(old, new, seen, overwrite=is_marker)

    def make_directory(name: str, new: Location) -> bool:
        new.backend.make_limited_dir(new.path, directories[name].path if source.backend is new.backend else None, ())
        return True

    if target_exists:
        basic.limit_permissions(target, [source])
    try:
        with copier.undoing(target, tree.directories if target_exists else list(directories), make_directory) as copy:
            copy(copies, (), SILENT)
            now = walking.scan(source, walking.never, with_unnamed=True).files
            if changed := [name for name, seen in tree.files.items() if now.get(name, seen) != seen]:
                raise AbortedError(f"{copies[changed[0]].source} changed meanwhile, so nothing has moved")
    except copier.LetterCaseError as error:
        raise AlreadyExistsError(error.strerror) from error
    _remove_moved(directories, copies)


def _remove_moved(directories: dict[str, Location], copies: dict[str, FileCopy]) -> None:
    """Deletes a tree that has been copied: pointers, records and then data, so that what is left is whole or unseen."""
    top, threads = directories[""], parallel.for_requests(directories[""])

    def remove_directory(name: str) -> None:
        if not directories[name].is_root:
            with contextlib.suppress(FileNotFoundError):
                top.backend.remove_dir(directories[name].path)

    for stage in reversed(layouts.Stage):
        moved = [copy for name, copy in copies.items() if layouts.stage(name) is stage]
        parallel.for_each(lambda copy: remove_moved(copy.source, copy.listed), moved, threads)
    for level in reversed(copier.by_depth(list(directories))):
        parallel.for_each(remove_directory, level, threads)
    if checks.is_also_directory(top):
        by_path = {copy.source.path: copy for copy in copies.values()}
        for hidden in removal.once_hidden(directories.values(), by_path):
            _move_once_hidden(hidden, by_path[hidden.path].target, by_path[hidden.path].listed)
