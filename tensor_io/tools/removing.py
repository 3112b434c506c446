"""`exists` and `remove`, and moving a checkpoint."""

from __future__ import annotations

from filesystems import internal as fs
from filesystems.errors import DataLossError, InvalidArgumentError, IsDirectoryError, NotFoundError
from filesystems.internal import FileStat, Location, PathArg, Progress, locate, reporting

from .. import formats
from ..core.limits import LimitError
from ..core.notices import why_unexpanded
from ..runs import editing
from ..storage import notes, records, removal, state_file
from ..storage.finding import open_reader
from ..storage.scanning import Scanner
from ..storage.steps import Step
from . import copying


def exists(path: PathArg) -> bool:
    """Whether a checkpoint is committed at a path that `load` takes, intact or not. An outage or a denial raises."""
    location = locate(path)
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
    """A record's path stands for its checkpoint."""
    location = locate(path).absolute()
    return location if location.is_root else location.sibling(records.checkpoint_name(location.name) or location.name)


def _step_at(location: Location, scanner: Scanner) -> Step | None:
    """None unless a run's own files speak of it."""
    if not any(fs.find(location.sibling(name)) for name in (state_file.NAME, notes.NAME)):
        return None
    run = scanner.scan()
    step = next((each for each in run.steps if each.location.name == location.name), None)
    if step and run.notes_fault:
        raise run.notes_fault
    return step


def require_removable(location: Location) -> None:
    with reporting("remove", location):
        location.require_writable()
        if step := _step_at(location, Scanner(location.parent)):
            editing.require_unpinned(step)


def _refusal(location: Location) -> OSError:
    if (found := fs.find(location)) is None:
        why = why_unexpanded(location.url)
        return NotFoundError("no checkpoint is at this path" + (f"; {why}" if why else ""))
    if found.is_directory:
        return IsDirectoryError("it is a directory; name a checkpoint inside it, or use gfile.rmtree")
    if whole := formats.whole_of(location.name):
        return InvalidArgumentError(f"it is only a shard of {whole}")
    return InvalidArgumentError("it is no checkpoint in a format that tensorenv writes; gfile.remove takes any file")


def remove_version(location: Location, seen: FileStat | None = None) -> None:
    with reporting("remove", location):
        location.require_writable()
        if location.is_root or not removal.files_of(location):
            raise _refusal(location)
        if step := _step_at(location, scanner := Scanner(location.parent)):
            editing.delete(location.parent, scanner, step.number, step.location.name, seen)
        else:
            removal.remove(location, seen)


def remove(path: PathArg) -> None:
    """Deletes all of a checkpoint's files, the commit record first. A run forgets it, and refuses if it is pinned."""
    remove_version(named_by(path))


def move(source: Location, target: Location, overwrite: bool, progress: Progress) -> None:
    """The source goes once the target is committed. On one disk, hard links save copying the shards."""
    require_removable(source)
    with open_reader(source, tolerant=True) as reader, reporting("move", source, target):
        place, record = named_by(target), reader.record.location
        if place.name.lower() == source.name.lower() and fs.is_same(
            record, place.sibling(place.name + record.name[len(source.name) :])
        ):
            raise InvalidArgumentError("the two are the same checkpoint")
        copying.copy_checkpoint(reader, place, overwrite, progress, may_link=True)
    remove_version(source, reader.record.stat)
