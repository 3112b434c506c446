"""Implements `exists` and `remove`, and the copy with which a checkpoint's move begins."""

from __future__ import annotations

from collections.abc import Mapping

from filesystems import internal as fs
from filesystems.errors import DataLossError, InvalidArgumentError, IsDirectoryError, NotFoundError
from filesystems.internal import (
    FileStat,
    Location,
    PathArg,
    Progress,
    locate_expanded,
    parallel,
    reporting,
    why_misplaced,
)

from ... import formats
from ...core.limits import LimitError
from ...runs import editing
from ...storage import commit, inventory, pins, records
from ...storage.inventory import Inventory
from ...storage.resolve import open_reader
from . import copying


def exists(path: PathArg) -> bool:
    """Whether a checkpoint is committed at a path that `load` takes, intact or not. An outage or a denial raises."""
    location = locate_expanded(path)
    try:
        open_reader(location, tolerant=True, lazy=True).close()
    except (NotFoundError, NotADirectoryError):
        return False
    except (DataLossError, InvalidArgumentError, LimitError) as error:
        if not location.is_root and (file := fs.open_if_file(location)):
            with file:
                name = records.checkpoint_name(location.name)
                is_named_so = formats.by_suffix(name) or name != location.name or formats.whole_of(name)
                return bool(is_named_so or formats.by_content(file))
        if error.filename == str(location.absolute()) and not fs.is_directory(location):
            raise
    return True


def named_by(path: PathArg | Location) -> Location:
    """Gives the location of the checkpoint that a path names. A record's path stands for its checkpoint."""
    location = locate_expanded(path).absolute()
    return location if location.is_root else location.sibling(records.checkpoint_name(location.name) or location.name)


def _refusal(location: Location) -> OSError:
    """Gives the error that says why a location is no checkpoint that `remove` can take."""
    if (found := fs.find(location)) is None:
        why = why_misplaced(location.url)
        return NotFoundError("no checkpoint is at this path" + (f"; {why}" if why else ""))
    if found.is_directory:
        return IsDirectoryError("it is a directory; name a checkpoint inside it, or use gfile.rmtree")
    if whole := formats.whole_of(location.name):
        return InvalidArgumentError(f"it is only a shard of {whole}")
    return InvalidArgumentError("it is no checkpoint in a format that tensorenv writes; gfile.remove takes any file")


def remove_all(locations: Mapping[Location, FileStat | None]) -> None:
    """Removes checkpoints, and takes those that are steps out of their runs.

    One that comes with the version of its record stays if it has been saved again since.
    """
    for directory, group in pins.by_directory(locations):
        with reporting("remove", group[0] if len(group) == 1 else directory):
            steps = editing.delete_named(directory, {each.name: locations[each] for each in group})
        others = [each for each in group if each.name not in steps]
        parallel.for_each(lambda each: commit.remove(each, locations[each]), others, parallel.for_requests(directory))


def remove(path: PathArg) -> None:
    """Deletes all of a checkpoint's files, the commit record first. A run forgets it, and refuses if it is pinned."""
    location = named_by(path)
    with reporting("remove", location):
        location.require_writable()
        if location.is_root or not (found := inventory.without_lock(location)).files():
            raise _refusal(location)
        if (whole := formats.whole_of(location.name)) and location.name in Inventory(location.sibling(whole)).shards:
            raise _refusal(location)
        if found.has_unrelated_layouts and locate_expanded(path).name != location.name:
            cause = f"{' and '.join(found.records)} are separate checkpoints of one name"
            raise InvalidArgumentError(f"{cause}: give {location.name} to remove both, or use gfile.remove")
    pins.require_unpinned([location], "remove")
    remove_all({location: None})


def copy_for_move(source: Location, target: Location, overwrite: bool, progress: Progress) -> FileStat:
    """Copies a checkpoint for a move, and gives the version of its record that may now be removed.

    On one disk, hard links save copying the shards.
    """
    with open_reader(source, tolerant=True) as reader, reporting("move", source, target):
        place, record = named_by(target), reader.record.location
        its_record = place.plus(record.name[len(source.name) :])
        if place.name.lower() == source.name.lower() and fs.is_same(record, its_record):
            raise InvalidArgumentError("the two are the same checkpoint")
        copying.copy_checkpoint(reader, place, overwrite, progress, may_link=True)
    return reader.record.stat
