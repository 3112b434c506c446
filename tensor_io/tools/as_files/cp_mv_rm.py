"""Copies, moves and removes a selection. Whatever can be refused is refused before anything changes."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping

from filesystems import internal as fs
from filesystems.errors import AlreadyExistsError, FailedPreconditionError, InvalidArgumentError, NotDirectoryError
from filesystems.internal import (
    FileStat,
    Location,
    Progress,
    described,
    layouts,
    locate,
    parallel,
    reporting,
    rereading,
)

from ...core.notices import some, warn
from ...storage import pins, records
from ...storage.resolve import open_reader
from . import copy_checks, copying, removing
from .selection import Item, Kind, Selection

_MOVE = "move to"


def _placed(selection: Selection, target: str, verb: str, overwrite: bool) -> list[tuple[Item, Location]]:
    """Pairs each item with the location that it goes to, and refuses a place that it may not take."""
    with reporting(verb, locate(target)):
        fs.require_meant(target)
    pins.require_no_patches((item.location for item in selection.items if item.kind is Kind.CHECKPOINT), "copy")
    if selection.is_many:
        placed = _placed_inside(selection.items, target, verb, overwrite)
    else:
        placed = [(item, copying.destination(item.location.name, target)) for item in selection.items]
    for (kind, source, *_), place in placed:
        if kind is Kind.DIRECTORY and fs.may_overlap(source, place) and fs.is_inside(place, source):
            raise described(InvalidArgumentError(f"{source} cannot go into itself"), verb, place)
    files = (place for item, place in placed if item.kind is not Kind.DIRECTORY)
    # A shard that replaces nothing changes no step, and may be one that a pinned step has lost.
    pins.require_unpinned((place for place in files if overwrite or not layouts.records_of(place.name)), "replace")
    return placed


def _placed_inside(items: list[Item], target: str, verb: str, overwrite: bool) -> list[tuple[Item, Location]]:
    directory = locate(target).absolute()
    with reporting(verb, directory):
        if (found := fs.find_in_way(directory)) and not found.is_directory:
            raise NotDirectoryError("it is a file, and several sources need a directory")
        _require_own_names(items, directory)
        listing = fs.list_if_present(directory) if found else fs.Listing((), ())
        taken = set() if overwrite else set(listing.files)
        if clash := set(listing.directories) & {i.location.name for i in items if i.kind is Kind.FILE or verb == _MOVE}:
            raise FailedPreconditionError(f"it has the directory {min(clash)} already")
        for item in items:
            names = records.candidates(item.location.name) if item.kind is Kind.CHECKPOINT else [item.location.name]
            if clash := taken.intersection(names):
                raise AlreadyExistsError(f"it has {min(clash)} already")
    return [(item, directory.child(item.location.name)) for item in items]


def _require_own_names(items: list[Item], directory: Location) -> None:
    """Refuses two sources, or files of theirs, that would be one in the directory."""
    first_of: dict[str, Location] = {}
    for item in items:
        files = {file.name: file for file in item.parts}
        if item.kind is Kind.FOREIGN:
            files = _new_names(item, directory.child(item.location.name))
        for name, file in (files | {item.location.name: item.location}).items():
            if (first := first_of.setdefault(name, file)).url != file.url:
                raise InvalidArgumentError(f"{first} and {file} would get the same name in it: give each a directory")


def _copy_checkpoint(source: Location, target: Location, overwrite: bool, progress: Progress) -> None:
    def attempt() -> None:
        with open_reader(source) as reader:
            copying.copy_checkpoint(reader, target, overwrite, progress)

    rereading(attempt)


def _new_names(item: Item, place: Location) -> dict[str, Location]:
    """A foreign checkpoint's files, by their names beside `place`. A record has its shards' names, so those stay."""
    record = item.parts[-1]
    shards = (*item.borrowed, *item.parts[:-1])
    start = len(record.path) - len(record.name)
    names = {shard.path[start:].replace(record.syntax.module.sep, "/"): shard for shard in shards}
    if place.name == item.location.name:
        return names | {record.name: record}
    if place.name in names:
        raise described(InvalidArgumentError("one of its own files has that name: give another"), "copy", record, place)
    kind = layouts.kind_of(record.name)
    if kind is layouts.Kind.FIRST_PART:  # the parts are found by their names alone
        old, new = layouts.parts_of(record.name), layouts.parts_of(place.name)
        if len(old) != len(new) or new[0] != place.name:
            cause = f"it is the first of {len(old)} parts, and its name must say so: give a directory, or such a name"
            raise described(InvalidArgumentError(cause), "copy", record, place)
        return {
            name: record.sibling(part) for part, name in zip(old, new, strict=True) if part in (*names, record.name)
        }
    if record.name.endswith(".weights.json"):  # Keras derives the first shard's name from it, whatever it lists
        cause = "Keras finds its shards by its name, so that must stay: give a directory, or convert it"
        raise described(InvalidArgumentError(cause), "copy", record, place)
    is_named_as_whole = record.name != item.location.name and layouts.kind_of(place.name) is not kind
    return names | {f"{place.name}.index.json" if is_named_as_whole else place.name: record}


def _files_of(placed: list[tuple[Item, Location]], may_link: bool) -> dict[str, copy_checks.Source]:
    """Gives the plain files and those of foreign checkpoints, by their names in the directory that they go to."""
    sources = {}
    for item, place in placed:
        if item.kind is Kind.FILE:
            sources[place.name] = copy_checks.Source(item.location, item.found, content=item.content)
        elif item.kind is Kind.FOREIGN:
            is_beside = fs.is_same(place.parent, item.location.parent)
            if is_beside and place.name.lower() == item.location.name.lower():
                raise described(InvalidArgumentError("the two are the same checkpoint"), "copy", item.location, place)
            for name, file in _new_names(item, place).items():
                if not (is_beside and file.path == item.location.sibling(name).path):
                    sources[name] = copy_checks.Source(file, fs.stat(file), may_link and file not in item.borrowed)
                elif not (may_link and layouts.kind_of(item.parts[-1].name) is layouts.Kind.ONNX):  # a graph is renamed
                    raise described(InvalidArgumentError(copying.WOULD_SHARE), "copy", item.location, place)
    return sources


def copy(selection: Selection, target: str, overwrite: bool, progress: Progress) -> None:
    """Copies the selected items to `target`, or into it. Directories and checkpoints go first, and plain files last."""
    placed = _placed(selection, target, "copy to", overwrite)
    files = _files_of(placed, may_link=False)
    if not selection.is_many and placed[0][0].kind is Kind.FILE:  # as with POSIX's cp
        files = {name: source._replace(follows_link=True) for name, source in files.items()}
    wholes = [(item, place) for item, place in placed if item.kind in (Kind.DIRECTORY, Kind.CHECKPOINT)]
    if overwrite:
        for item, place in wholes:
            # The target itself may be a link, since the user has named it.
            if item.kind is Kind.DIRECTORY and place.path != locate(target).absolute().path:
                copy_checks.require_no_link(place)
    for item, place in wholes[1:]:  # the first makes its own refusals in time
        if item.kind is Kind.DIRECTORY:
            copying.require_tree_copyable(item.location, place, overwrite)
    if files and wholes:
        copying.require_files_copyable(placed[0][1].parent, files, overwrite)
    for item, place in wholes:
        work = copying.copy_tree if item.kind is Kind.DIRECTORY else _copy_checkpoint
        work(item.location, place, overwrite, progress)
    if files:  # last, since one may point to a checkpoint
        copying.copy_files(placed[0][1].parent, files, overwrite, progress)


def _require_may_go(items: list[Item], verb: str) -> None:
    """Refuses to take away anything read-only, the top of a store, or a directory that holds the working one."""
    for kind, location, *_ in items:
        with reporting(verb, location):
            location.require_writable()
            if location.is_root:
                raise InvalidArgumentError("it is the top of its store; a pattern such as * takes what it holds")
            if kind is Kind.DIRECTORY and not location.is_remote and fs.is_inside(locate("."), location):
                raise InvalidArgumentError("it holds the working directory")


def _require_unpinned(items: list[Item], verb: str) -> None:
    for item in items:
        if item.kind is Kind.DIRECTORY:
            with reporting(verb, item.location):
                fs.require_no_pins(item.location)
    pins.require_unpinned((item.location for item in items if item.kind is not Kind.DIRECTORY), verb)


def require_removable(items: list[Item]) -> None:
    """Makes the refusals of `remove`, and changes nothing."""
    _require_may_go(items, "remove")
    _require_unpinned(items, "remove")


def _remove_foreign(items: list[Item], versions: Mapping[str, FileStat] | None = None) -> None:
    """Removes foreign checkpoints, the records first, so that no part of one ever opens.

    A move takes only the `versions` that it has copied.
    """

    def remove(file: Location) -> None:
        if versions is None:
            fs.discard(file)
        elif file.path in versions:
            fs.remove_moved(file, versions[file.path])

    shards = {file.url: file for item in items for file in item.parts[:-1]}  # several may list one
    for files in ([item.parts[-1] for item in items], list(shards.values())):
        if files:
            parallel.for_each(remove, files, parallel.for_requests(files[0]))
    for item in items:
        if left := [file.name for file in item.borrowed if fs.find(file)]:
            warn(f"{item.location}: left {some(left, 3)}, which may be another checkpoint's too")


def _only_respells(item: Item, place: Location) -> bool:
    """Tells whether a move only changes the letter case of a name.

    On a disk that ignores case, such a target exists, and is no other file.
    """
    return place.name.lower() == item.location.name.lower() and fs.is_same(item.location, place, must_know=False)


def _leave_newer_pointer(source: Location, target: Location, selected: bytes) -> None:
    """Mends the move of a pointer whose run went on just then.

    The newer content goes back, and the target gets the one that was selected.
    """
    if (moved := fs.read_bytes(target)) == selected:
        return
    for place, content, over in ((source, moved, fs.ABSENT), (target, selected, fs.ANY)):
        with contextlib.suppress(AlreadyExistsError), fs.StagedFile(place, over=over, limits=[target]) as file:
            file.append(content)
    warn(f"{source} stays, since its run has gone on to a step that was not selected")


def move(selection: Selection, target: str, overwrite: bool, progress: Progress) -> None:
    """Moves the selected items to `target`, or into it.

    Checkpoints leave last, or their run would rewrite a `checkpoint` file that is to move with them.
    """
    _require_may_go(selection.items, "move")
    placed, copied = _placed(selection, target, _MOVE, overwrite), {}
    _require_unpinned(selection.items, "move")
    foreign = [(item, place) for item, place in placed if item.kind is Kind.FOREIGN]
    files = _files_of(foreign, may_link=True)
    for name, (source, *_) in files.items():
        # Through a linked directory, the source's removal would take the only file.
        linked = foreign[0][1].parent.child(name)
        if fs.is_same(source, linked, must_know=False):
            raise described(InvalidArgumentError("the two are the same file: remove the link"), "move", source, linked)
    renamed = [(item, place) for item, place in placed if item.kind is Kind.FILE and not _only_respells(item, place)]
    superseded = []
    if renamed:
        superseded = copying.require_files_copyable(placed[0][1].parent, files | _files_of(renamed, False), overwrite)
    if files:
        copying.copy_files(foreign[0][1].parent, files, overwrite, progress)
    versions = {each.location.path: each.listed for each in files.values()}
    for item, place in sorted(placed, key=lambda pair: (pair[0].kind is Kind.FILE, layouts.stage(pair[1].name))):
        if item.kind is Kind.CHECKPOINT:
            copied[item.location] = removing.copy_for_move(item.location, place, overwrite, progress)
        elif item.content is not None and fs.find(item.location) != item.found:
            warn(f"{item.location} stays, since its run has gone on to a step that was not selected")
        elif item.kind is Kind.FILE and item.location.path in versions:  # a shard that several of them share
            fs.remove_moved(item.location, versions[item.location.path])
        elif item.kind is not Kind.FOREIGN:
            if place.backend.guarantees.real_directories:
                fs.create_dirs(place.parent)
            fs.rename(item.location, place, overwrite=overwrite, directories=True)
            if item.content is not None and not fs.is_same(item.location, place, must_know=False):
                _leave_newer_pointer(item.location, place, item.content)
    copying.remove_superseded(superseded)
    removing.remove_all(copied)
    _remove_foreign([item for item, _ in foreign], versions)


def remove(items: list[Item]) -> None:
    """Removes the items, unless any of them is pinned or otherwise may not go."""
    require_removable(items)
    removing.remove_all({item.location: None for item in items if item.kind is Kind.CHECKPOINT})
    named = {item.location.path for item in items if item.kind is Kind.FILE}
    foreign = []
    for item in items:
        if item.kind is Kind.DIRECTORY:
            fs.TreeRemoval().run(item.location)
        elif item.kind is Kind.FOREIGN:
            foreign.append(item._replace(borrowed=tuple(file for file in item.borrowed if file.path not in named)))
    _remove_foreign(foreign)
    if files := [item.location for item in items if item.kind is Kind.FILE]:
        parallel.for_each(fs.discard, files, parallel.for_requests(files[0]))
