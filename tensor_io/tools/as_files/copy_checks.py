"""Finds what is in a copy's way at the target, and refuses what must not be replaced. Start at `refuse_in_way`.

Nothing here changes a file. Throughout, `top` is the target directory, `sources` has the files to copy by their names
within it, and `present` has the names that exist there already.
"""

from __future__ import annotations

import contextlib
from collections.abc import Container, Mapping
from typing import NamedTuple

from filesystems import internal as fs
from filesystems.errors import (
    AlreadyExistsError,
    DataLossError,
    FailedPreconditionError,
    InvalidArgumentError,
)
from filesystems.internal import (
    FileCopy,
    FileStat,
    Location,
    described,
    layouts,
    reporting,
)

from ... import formats
from ...formats.shared.reader import Reader
from ...storage import pins, records
from ...storage.generations import ShardNames
from ...storage.inventory import Inventory


class Source(NamedTuple):
    """A file to copy."""

    location: Location
    listed: FileStat
    may_link: bool = False
    content: bytes | None = None  # as it was when it was listed
    follows_link: bool = False  # at the target, where a link is otherwise replaced


class Superseded(NamedTuple):
    """A checkpoint in another format, under the name that a copied one is about to get."""

    location: Location
    record: str  # by its name within the tree


def _is_record(file: Location) -> bool:
    return file.name in Inventory(file.sibling(records.checkpoint_name(file.name))).records


def _superseded(top: Location, sources: Mapping[str, Source], present: Container[str]) -> list[Superseded]:
    superseded = []
    for name, source in sources.items():
        whole = records.checkpoint_name(layouts.base_name(name))
        own = source.location.name
        if own.removeprefix(records.checkpoint_name(own)) != layouts.base_name(name).removeprefix(whole):
            continue  # an index under another kind of name is no checkpoint, and takes the place of none
        for record in records.candidates(whole):
            other = layouts.beside(name, record)
            is_left_there = other in present and other not in sources
            if is_left_there and _is_record(source.location) and _is_record(top.child(other)):
                superseded.append(Superseded(top.child(layouts.beside(name, whole)), other))
    return superseded


def open_ours(index: Location) -> Reader | None:
    """Opens the checkpoint of this index, if its shards are named as a commit would name them. Otherwise gives None.

    Any other's files must keep their names, by which a user may open them.
    """
    whole = index.sibling(records.checkpoint_name(index.name))
    if whole.name == index.name or not (reader := records.open_named(whole, native_only=True)):
        return None
    if reader.record.location.path == index.path and reader.format in formats.WRITABLE:
        format, names = formats.WRITABLE[reader.format], [file.name for file in reader.data_files]
        pattern, ours = format.shard_pattern(whole.name), ShardNames(format, whole.name, len(names))
        if names and pattern and pattern.fullmatch(names[0]) and names == ours.of(format.generation_of(names[0])):
            return reader
    reader.close()
    return None


def _files_if_same(source: Location, target: Location) -> list[Location]:
    """Gives the source checkpoint's files, if the target's index is of one that differs at most in its generation."""
    with contextlib.suppress(DataLossError, InvalidArgumentError, FileNotFoundError), contextlib.ExitStack() as stack:
        ours, theirs = (stack.enter_context(open_ours(each) or contextlib.nullcontext()) for each in (source, target))
        if ours and theirs and len(ours.data_files) == len(theirs.data_files):
            name, generation = ours.location.name, len(ours.data_files)
            if ours.record_for_copy(name, generation) == theirs.record_for_copy(name, generation):
                return ours.files() if all(map(_have_same_bytes, ours.data_files, theirs.data_files)) else []
    return []


def _have_same_bytes(source: Location, target: Location) -> bool:
    with fs.RandomAccessFile(source) as ours, fs.RandomAccessFile(target) as theirs:
        return fs.have_same_bytes(ours, theirs)


def _without_same_pinned(top: Location, sources: Mapping[str, Source], present: set[str]) -> dict[str, Source]:
    """Passes over the files of a step that is pinned in the target, and is the same there."""
    same: set[str] = set()
    for name in sorted(fs.pinned_among(top, present, sources), key=layouts.stage, reverse=True):
        if (source := sources[name].location).path not in same:
            whole = _files_if_same(source, top.child(name))
            same.update(file.path for file in whole or ([source] if _have_same_bytes(source, top.child(name)) else []))
    return {name: source for name, source in sources.items() if source.location.path not in same}


def _require_pins_kept(top: Location, sources: Mapping[str, Source], present: set[str]) -> None:
    """Refuses to replace a pinned step or lose a pin, within `top` or in any run that a link there leads to."""
    replaced = {name: top.child(name) for name in sources if name in present}
    with reporting("copy to", top):
        pin_files = {name: sources[name].location for name in replaced if layouts.base_name(name) == layouts.PIN_FILE}
        incoming = {name: (fs.read_bytes(file), file) for name, file in pin_files.items()}
        fs.require_pins_kept(top, present, sources, (), incoming)
        linked = {name: real for name, file in replaced.items() if (real := file.following_links()).path != file.path}
    pins.require_unpinned(linked.values(), "replace")
    for name, real in linked.items():
        if real.name == layouts.PIN_FILE:
            _require_pins_kept(real.parent, {real.name: sources[name]}, set(fs.list_dir(real.parent).files))


def _require_no_linked_directory(top: Location, replaced: set[str]) -> None:
    """Refuses to replace files through a link such as `latest`, since nobody has named the checkpoint there."""
    for name in sorted(set[str]().union(*map(layouts.directories_above, replaced)) - {""}):
        require_no_link(top.child(name))


def require_no_link(directory: Location) -> None:
    """Refuses to copy into a directory that is a link."""
    if fs.is_link(directory):
        cause = "it is a link, and the files that it leads to would be replaced: remove it, or use sync"
        raise described(FailedPreconditionError(cause), "copy into", directory)


def _require_others_kept(top: Location, sources: Mapping[str, Source], present: set[str]) -> None:
    """Refuses to change a file of an intact checkpoint whose record is not among the sources."""
    opened, replaced = layouts.opener_in(top), present.intersection(sources)
    for record, shards in (fs.Records(present, opened).listing(replaced, but=sources) if replaced else {}).items():
        differing = (name for name in sorted(shards) if not _have_same_bytes(sources[name].location, top.child(name)))
        changed = next(differing, None)
        if changed and layouts.is_intact(record, present, opened):
            cause = f"{top.child(record)} needs that file as it is: remove that first, or use another directory"
            raise described(FailedPreconditionError(cause), "copy", sources[changed].location, top.child(changed))


def _require_whole_sources(top: Location, sources: Mapping[str, Source], present: set[str]) -> None:
    """Refuses to replace an intact checkpoint by a record that would lack a shard."""
    ours = fs.Records(present.intersection(sources), lambda name: fs.RandomAccessFile(sources[name].location))
    for record in sorted(ours.names):
        needed = (shard for shard, must_exist in ours.read(record)[0].items() if must_exist)
        unseen = (shard for shard in needed if shard not in sources and shard not in present)
        missing = next((shard for shard in unseen if not fs.find(top.child(shard))), None)
        whole = layouts.checkpoint_of(record)
        is_outranked = whole != record and whole in sources  # as an index that transformers has left behind
        if missing and not is_outranked and layouts.is_intact(record, present, layouts.opener_in(top)):
            cause = f"{missing} is missing, and it would replace an intact checkpoint: remove that one first"
            raise described(DataLossError(cause), "copy", sources[record].location, top.child(record))


def _require_nothing_hidden(top: Location, sources: Mapping[str, Source], staying: set[str]) -> None:
    """Refuses to copy a checkpoint beside an older layout of it, which readers would take instead."""
    copies = {name: FileCopy(each.location, top.child(name), each.listed) for name, each in sources.items()}
    for name in fs.older_layouts(copies, top, staying):
        cause = "it is an older layout of a checkpoint, and would hide the new one: remove it first"
        raise described(FailedPreconditionError(cause), "copy beside", top.child(name))


def refuse_in_way(
    top: Location, sources: Mapping[str, Source], present: set[str], overwrite: bool
) -> tuple[dict[str, Source], list[Superseded]]:
    """Refuses what may not be replaced. Gives what to copy, and the checkpoints that are to be removed afterwards."""
    if not overwrite and (name := next(filter(present.__contains__, sources), None)):
        raise described(AlreadyExistsError("target path exists"), "copy", sources[name].location, top.child(name))
    superseded = _superseded(top, sources, present)
    if superseded and not overwrite:
        old = superseded[0]
        raise described(AlreadyExistsError(f"the checkpoint exists, as {old.record}"), "copy", old.location)
    to_copy = _without_same_pinned(top, sources, present)
    _require_pins_kept(top, to_copy, present)
    _require_no_linked_directory(top, present.intersection(to_copy) | {old.record for old in superseded})
    _require_others_kept(top, sources, present)
    _require_whole_sources(top, to_copy, present)
    _require_nothing_hidden(top, sources, present - {old.record for old in superseded})
    return to_copy, superseded
