"""Opens a checkpoint from any path that a person would give: its name, one of its files, or a directory.

`_open` tries the path as a file or prefix, then as a directory, and last by a listing of its neighbours.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable

from filesystems import internal as fs
from filesystems.errors import DataLossError, InvalidArgumentError, NotFoundError, PermissionDeniedError, ReplacedError
from filesystems.internal import (
    Listing,
    Location,
    PathArg,
    RandomAccessFile,
    locate_expanded,
    logger,
    reporting,
    rereading,
    why_misplaced,
)

from .. import formats
from ..core.notices import warn
from ..formats.shared import model_folder
from ..formats.shared.base import Format
from ..formats.shared.reader import Reader
from . import records
from .run_index import state_file
from .run_index.latest import latest_in

_NO_WEIGHTS = ("training_args.bin",)  # transformers leaves it beside a run's steps
_SHARD_NUMBERS = re.compile(r"-\d+-of-\d+(?=\.(?!gguf)\w+$)")  # GGUF has no index: each part finds the others
_log = logger(__name__)


def open_reader(path: PathArg | Location, *, tolerant: bool = False, lazy: bool = False) -> Reader:
    """Opens the checkpoint that a path stands for, and starts again if a writer replaces it meanwhile.

    Unless `tolerant`, a tensor that is already known to be damaged fails the whole checkpoint.

    With `lazy`, the caller will `describe` the tensors that it needs. Where the store has commits, the reader's
    locations stay on the one that was opened, and so does every location that is made from them.
    """
    location = locate_expanded(path).absolute()

    def attempt() -> Reader:
        with reporting("open", location):
            try:
                reader = _open(location.at_one_commit())
                reader.describe(() if lazy else None)
                return reader
            except NotFoundError as error:
                location.require_intact_url()
                if why := why_misplaced(path):
                    raise NotFoundError(f"{error.strerror}; {why}") from error
                raise

    reader = rereading(attempt)
    _log.info("opened %s: %s, %d tensors", reader.location, reader.format, len(reader.names()))
    try:
        if reader.broken and not tolerant:
            raise next(iter(reader.broken.values()))
        warn_of_notes(reader)
    except BaseException:
        reader.close()
        raise
    return reader


def on_one_commit(paths: Iterable[PathArg]) -> list[PathArg | Location]:
    """Ties several paths in one repository to the same commit of it, whatever is pushed meanwhile."""
    locate = fs.one_commit_locator()
    # A local path stays as it was written, which is what `why_misplaced` goes by.
    found = ((path, locate(fs.expand_home(path))) for path in paths)
    return [location if location.is_remote else path for path, location in found]


def version_without_time(reader: Reader) -> object:
    """Tells two versions apart on a store that has no times, where their `fingerprint` may be equal. Else None."""
    record = reader.record
    return None if record.stat.mtime_nsec else record.location.commit() or record.stat.version


def warn_of_notes(reader: Reader) -> None:
    """Warns of each remark that the reader has collected, once."""
    while reader.notes:
        warn(f"{reader.location}: {reader.notes.pop(0)}")


def _open(location: Location) -> Reader:
    try:
        if reader := None if location.is_root else _open_as_file(location):
            return reader
    except PermissionDeniedError:  # credentials may cover `run/`, and not `run.index` beside it
        if not fs.is_directory(location):
            raise
        return _open_directory(location)
    return _open_directory(location) if fs.is_directory(location) else _open_last_resort(location)


def _open_as_file(location: Location) -> Reader | None:
    """Opens the path as a checkpoint's name or as one of its files. None if it is neither."""
    name = location.name
    for format in formats.FORMATS:
        if name in format.signposts:
            return _open_if_saved_as(location) or _open_directory(location.parent)
        if format.always_has_record and (reader := _open_from_part(location, format)):
            return reader
    if (base := records.checkpoint_name(name)) != name and (file := fs.open_if_file(location)):
        return formats.open_record(file, records.candidates(base).get(name))
    return records.open_named(location, _open_other_file)


def _open_from_part(location: Location, format: Format) -> Reader | None:
    """Opens the checkpoint of which this is a companion, or a shard that cannot be read alone."""
    name = location.name
    of_shard = format.whole_of(name)
    whole = of_shard or next((name.removesuffix(each) for each in format.companions if name.endswith(each)), None)
    if whole and (reader := _open_if_saved_as(location) or records.open_named(location.sibling(whole))):
        return reader
    if of_shard and fs.find(location):
        raise NotFoundError(f"this is a data shard, and its {whole}{format.record_suffix} is missing")
    return None


def _open_if_saved_as(location: Location) -> Reader | None:
    """Opens the bundle of exactly this name, if any, so that it is not taken for a part of another checkpoint."""
    record = fs.open_if_file(location.plus(f"{formats.DEFAULT.record_suffix}"))
    return formats.open_record(record, formats.DEFAULT) if record else None


def _open_other_file(file: RandomAccessFile) -> Reader | None:
    """Opens a record under any name, or the checkpoint that a state file names. None for any other file."""
    name, start = file.location.name, state_file.start_of(file)
    for format in formats.FORMATS:
        if format.recognizes_record(name, start):
            return formats.open_record(file, format)
    if state_file.KEY not in start and (name != state_file.NAME or formats.is_known(file)):
        return None
    with file, reporting("open", file.location):
        directory, named = file.location.parent, state_file.parse_file(file).latest
        try:
            prefix = latest_in(directory, name)
        except PermissionDeniedError:  # credentials may allow reading, and not listing
            prefix = state_file.follow(directory, named)
        if prefix is None:
            if isinstance(now := state_file.read(directory, name), state_file.State) and now.latest != named:
                raise _moved_on()
            raise NotFoundError(f"it names {named!r}, which is neither there nor beside it")
    return _open_seen(prefix)


def _moved_on() -> ReplacedError:
    return ReplacedError("the checkpoint was replaced or removed while it was being opened")


def _open_seen(location: Location) -> Reader:
    """Opens a checkpoint that has just been seen. If it is gone now, a writer has moved on to another."""
    if reader := records.open_named(location, _open_other_file) or _open_listed(location, _siblings(location)):
        reader.stands_for_run = True
        return reader
    _explain_links(location)
    raise _moved_on()


def _explain_links(location: Location) -> None:
    for name in records.candidates(location.name):
        with reporting("open", record := location.sibling(name)):
            fs.explain_link(record)


def _siblings(location: Location) -> list[str]:
    """The files beside it that could be its shards, and a few more."""
    return sorted(fs.list_if_present(location.parent, re.split(r"[.?]", location.name)[0]).files)


def _open_listed(location: Location, siblings: list[str]) -> Reader | None:
    """Opens a checkpoint whose record only a listing can find. None if `siblings` has no such record."""
    for format in formats.FORMATS:
        if record := format.record_among(location.name, siblings):
            return formats.open_record(RandomAccessFile(location.sibling(record)), None)
    return None


def _open_last_resort(location: Location) -> Reader:
    """Opens a name that has no record of its own, or else raises an error that says what is there instead."""
    name, siblings = location.name, _siblings(location)
    if reader := _open_listed(location, siblings):
        return reader
    _explain_links(location)
    if any(record in siblings for record in records.candidates(name)):  # it changed its layout as we looked
        raise _moved_on()
    for format in formats.FORMATS:
        if shards := [file for file in siblings if format.whole_of(file) == name]:
            cause = f"{name}{format.record_suffix} is missing; the save or the copy did not finish"
            raise NotFoundError(f"{cause}, and {shards[0]} is only a part")
    similar = [each for each in _checkpoints_among(siblings) if each.startswith(name)]
    raise NotFoundError("no checkpoint is at this path" + (f"; there is {', '.join(similar[:5])}" if similar else ""))


def _checkpoints_among(names: list[str]) -> list[str]:
    visible = [name for name in names if not name.startswith(".")]
    return sorted({name for format in formats.FORMATS for name in format.checkpoints_among(visible)})


def _open_directory(directory: Location) -> Reader:
    """Opens what a directory stands for: its model, its latest step, or its only checkpoint."""
    listing = fs.list_if_present(directory)
    names = _checkpoints_among(list(listing.files))
    if state_file.NAME not in listing.files and (both := model_folder.base_and_adapter(listing.files)):
        _only_one(both)  # which refuses, since either alone is another model
    inner_names = [format.inner_name for format in formats.FORMATS if format.inner_name]
    present = [name for name in inner_names if name in names or name in listing.files]
    if present and state_file.NAME not in listing.files:
        names = present[:1]
    elif newest := latest_in(directory):
        return _open_seen(newest)
    if names:
        with reporting("open", only := directory.child(_only_one(names))):
            return records.open_named(only) or _open_last_resort(only)
    for name in inner_names:  # they may lie deeper, and a server may list nothing
        if reader := records.open_named(directory.child(name)):
            return reader
    with contextlib.suppress(DataLossError, InvalidArgumentError):  # one of ours may have the state file's name
        if state_file.NAME in listing.files and (
            reader := records.open_named(directory.child(state_file.NAME), native_only=True)
        ):
            return reader
    if file := _others_file(directory, listing):
        with reporting("open", file):
            return _open(file)
    below = ", ".join(sorted(listing.directories)[:10])
    raise NotFoundError("the directory holds no checkpoint" + (f"; below it are {below}" if below else ""))


def _others_file(directory: Location, listing: Listing) -> Location | None:
    """What stands for a directory that has no checkpoint of ours or TensorFlow's."""
    for name in [*(name for format in formats.FORMATS for name in format.usual_names), state_file.NAME]:
        if name in listing.files or (not listing.files and not listing.directories and fs.find(directory.child(name))):
            return directory.child(name)
    if step := next(filter(None, (format.within(directory, listing) for format in formats.FORMATS)), None):
        return step
    visible = [name for name in listing.files if not name.startswith(".") and name not in _NO_WEIGHTS]
    wholes = [_SHARD_NUMBERS.sub("", name).removesuffix(".index.json") for name in visible]
    found = {name: format for format in formats.FORMATS for name in format.usual_among(wholes)}
    originals = [name for name, format in found.items() if not format.is_export]
    names = sorted(originals or found)  # an export counts only if there is nothing else
    if not names:
        return None
    only = _only_one(names)
    if only not in visible and f"{only}.index.json" not in visible:
        raise NotFoundError(f"{only}.index.json is missing, and its shards are only parts")
    return directory.child(only)


def _only_one(names: list[str]) -> str:
    if len(names) > 1:
        shown = ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")
        raise InvalidArgumentError(f"it holds several checkpoints; give the path of one: {shown}")
    return names[0]
