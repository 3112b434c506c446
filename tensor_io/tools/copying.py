"""Copies checkpoints, and trees that may hold some, byte for byte and by the commit rule."""

from __future__ import annotations

import contextlib
import functools
from typing import NamedTuple

from filesystems import internal as fs
from filesystems.errors import AlreadyExistsError, DataLossError, FailedPreconditionError, InvalidArgumentError
from filesystems.internal import Location, Meter, Progress, described, reporting

from .. import formats
from ..formats.reader import Reader
from ..storage import records, state_file
from ..storage.claim import Claim
from ..storage.commit import commit_copies
from ..storage.survey import Survey


def copy_checkpoint(reader: Reader, target: Location, overwrite: bool, progress: Progress) -> None:
    """For a checkpoint of several files."""
    with Meter(progress, sum(map(fs.file_size, reader.data_files)), "copying") as meter:
        if reader.format in formats.WRITABLE:
            _copy_shards(reader, target, overwrite, meter)
        else:
            pairs = [_Pair(file, target.sibling(reader.name_for_copy(file, target.name))) for file in reader.files()]
            _copy_files(pairs, [target.parent], overwrite, meter)


def _copy_shards(reader: Reader, target: Location, overwrite: bool, meter: Meter) -> None:
    format = formats.WRITABLE[reader.format]
    with reporting("copy", reader.location, target):
        formats.for_writing(target.name, format.name)
        companions = {reader.location.plus(suffix): target.plus(suffix) for suffix in format.companions}
        companions = {old: new for old, new in companions.items() if fs.find(old)}
        if not overwrite and (taken := next(filter(fs.find, companions.values()), None)):
            raise AlreadyExistsError(f"{taken} exists")
    claim = Claim(target, overwrite=overwrite)

    def encode(count: int) -> bytes:
        return reader.record_for_copy(claim.location.name, count)

    commit_copies(claim, format, [reader], encode, may_link=False, on_bytes=meter.add)
    for old, new in companions.items():
        fs.copy_file(old, new, overwrite=overwrite, durable=True)
        fs.sync_dir(target.parent)


class _Pair(NamedTuple):
    source: Location
    target: Location

    @property
    def is_record(self) -> bool:
        return records.checkpoint_name(self.source.name) != self.source.name

    @property
    def is_state_file(self) -> bool:
        return self.source.name == state_file.NAME


class _Rival(NamedTuple):
    """A checkpoint in another format, under the name that a copied one is about to get."""

    location: Location
    record: str


def _is_record(file: Location) -> bool:
    survey = Survey(file.sibling(records.checkpoint_name(file.name)))
    survey.read_records()
    return file.name in survey.live


def _rivals(pairs: list[_Pair]) -> list[_Rival]:
    copied = {target.path for _, target in pairs}
    listings: dict[str, set[str]] = {}
    rivals = []
    for source, target in pairs:
        if (directory := target.parent).path not in listings:
            prefix, listings[directory.path] = target.name.partition(".")[0] if len(pairs) == 1 else "", set()
            with contextlib.suppress(PermissionError):  # credentials may allow writing alone
                listings[directory.path].update(fs.list_if_present(directory, prefix).files)
        location = target.sibling(records.checkpoint_name(target.name))
        for record in records.candidates(location.name):
            file = target.sibling(record)
            would_stay = record in listings[directory.path] and file.path not in copied
            if would_stay and _is_record(source) and _is_record(file):
                rivals.append(_Rival(location, record))
    return rivals


def _replace_checkpoint(source: Location, target: Location, meter: Meter) -> list[Location]:
    """That needs the whole protocol. Gives the files that it has copied: none, if the source only has such a name."""
    with contextlib.suppress(DataLossError, InvalidArgumentError):
        reader = records.open_named(source.sibling(records.checkpoint_name(source.name)), native_only=True)
        if reader and reader.record.location.path == source.path and reader.format in formats.WRITABLE:
            with reader:
                _copy_shards(reader, target.sibling(reader.location.name), True, meter)
            return reader.files()
    return []


def _require_own_name(pair: _Pair, earlier: _Pair) -> None:
    if pair is not earlier and fs.is_same(pair.target, earlier.target):
        cause = f"the target ignores letter case, so this would replace the copy of {earlier.source}"
        raise described(FailedPreconditionError(cause), "copy", *pair)


def _copy_files(pairs: list[_Pair], directories: list[Location], overwrite: bool, meter: Meter) -> None:
    """Records go last. If it fails or is interrupted, what it created is removed again."""
    existing = {target.path for _, target in pairs if fs.find_in_way(target)}
    if existing and not overwrite:
        source, target = next(pair for pair in pairs if pair.target.path in existing)
        raise described(AlreadyExistsError("target path exists"), "copy", source, target)
    rivals = _rivals(pairs)
    if rivals and not overwrite:
        raise described(AlreadyExistsError(f"the checkpoint exists, as {rivals[0].record}"), "copy", rivals[0].location)
    with contextlib.ExitStack() as undo:
        for directory in directories:
            if not fs.find_in_way(directory):
                fs.create_dirs(directory)
                undo.callback(fs.remove_if_empty, directory)
        done: set[str] = set()
        by_folded_path: dict[str, _Pair] = {}
        for pair in pairs:
            if pair.is_record and pair.target.path in existing:
                done.update(file.path for file in _replace_checkpoint(*pair, meter))
        for pair in sorted(pairs, key=lambda pair: (pair.is_state_file, pair.is_record)):
            source, target = pair
            _require_own_name(pair, by_folded_path.setdefault(target.path.lower(), pair))
            if source.path not in done:
                if pair.is_record or pair.is_state_file:
                    fs.sync_dir(target.parent)
                fs.copy_file(source, target, overwrite=overwrite, durable=True, on_bytes=meter.add)
                if target.path not in existing:
                    undo.callback(fs.take_back, target, fs.find_in_way(target))
        for directory in directories:
            fs.sync_dir(directory)
        undo.pop_all()
    for rival in rivals:
        Claim(rival.location).run(functools.partial(Claim.remove, record=rival.record))


def copy_tree(source: Location, target: Location, overwrite: bool, progress: Progress) -> None:
    if fs.is_inside(target, source):
        raise described(InvalidArgumentError("a directory cannot be copied into itself"), "copy", source, target)
    tree = fs.scan(source)
    pairs = [_Pair(source.child(name), target.child(name)) for name in tree.files]
    with Meter(progress, sum(found.length for found in tree.files.values()), "copying") as meter:
        _copy_files(pairs, [target, *map(target.child, tree.directories)], overwrite, meter)


def copy_file(source: Location, target: Location, overwrite: bool, progress: Progress) -> None:
    with Meter(progress, fs.file_size(source), "copying") as meter:
        directories = [target.parent] if target.backend.guarantees.real_directories else []
        _copy_files([_Pair(source, target)], directories, overwrite, meter)
