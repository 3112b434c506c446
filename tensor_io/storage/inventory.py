"""Finds which files around a checkpoint's name belong to that checkpoint. A file's name alone never shows that."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from filesystems import internal as fs
from filesystems.errors import DataLossError, InvalidArgumentError, UnimplementedError
from filesystems.internal import FileStat, Listing, Location, RandomAccessFile, parallel, staged_for

from .. import formats
from ..core import limits
from ..formats.shared.base import WritableFormat
from . import journal, records
from .journal import Journal

_UNREADABLE = (DataLossError, UnimplementedError, limits.LimitError)
_DANGLING_LINK = FileStat(0, 0, False)
_DIRECTORY = FileStat(0, 0, True)


class Record(NamedTuple):
    """A file that makes the checkpoint visible."""

    version: FileStat
    shards: frozenset[str] = frozenset()
    is_damaged: bool = False  # so that it cannot say which its shards are


class Inventory:
    """One look at a checkpoint's files. It does not follow later changes.

    It lists the directory where that is quick. In a crowded one it asks for single names instead, and so on a disk it
    sees no journal or staging file, unless it is `thorough`. `expected` names a record to open along with the listing.

    Attributes:
        hides_journals: the directory is so crowded that only a thorough look sees them.
        location: spelled as the checkpoint's files are, on a disk that ignores letter case.
        formats: every name that a record could have, with its format. A reader takes the first that exists.
        found: what is under those names, be it a record, another file or a directory.
        records: those of them that are a checkpoint which we may replace.
        borrowed: the shards that they list under names which are not this checkpoint's.
        is_name_replaceable: the file of the very name is no record, but is empty, or in part a checkpoint.
    """

    def __init__(self, location: Location, *, thorough: bool = False, expected: str | None = None) -> None:
        list_few = functools.partial(fs.list_if_few, location.parent)
        calls: list[Callable[[], object]] = [functools.partial(list_few, each) for each in _prefixes(location)]
        if expected:
            calls.append(lambda: fs.open_if_file(location.sibling(expected)))
        answers = parallel.together(location, *calls)
        self._opened: dict[str, RandomAccessFile | None] = {expected: answers.pop()} if expected else {}
        self.hides_journals = answers[-1] is None
        self._take_in(location, answers)
        if not self._is_listed and (thorough or self._ignores_case()):
            self._list_everything()
        self.borrowed: set[str] = set()
        self.is_name_replaceable = False
        self.records = {name: record for name in list(self.found) if (record := self._read_record(name))}
        self.journals = self._read_journals()

    def _take_in(self, location: Location, answers: list[Listing | None]) -> None:
        """Keeps the entries of these listings that concern the checkpoint. None stands for a listing not made."""
        listings = [listing for listing in answers if listing is not None]
        self.location = location = _as_stored(location, listings)
        self.formats = records.candidates(location.name)
        self._patterns = {each: p for each in formats.WRITABLE.values() if (p := each.shard_pattern(location.name))}
        self._is_listed = len(listings) == len(answers)
        self._listed: dict[str, FileStat] = {}  # all that has the name of a record, shard, journal or staging file
        for listing in listings:
            for file in filter(self._is_related, listing.files):
                self._listed[file] = (listing.stats or {}).get(file) or self._stat(file) or _DANGLING_LINK
            self._listed |= dict.fromkeys(filter(self._is_related, listing.directories), _DIRECTORY)
        self.found = self.existing(self.formats)

    def _list_everything(self) -> None:
        directory = self.location.parent
        self._take_in(self.location, [fs.list_if_present(directory, each) for each in _prefixes(self.location)])

    def _ignores_case(self) -> bool:
        """Whether the disk ignores letter case. Only a listing then tells how a name is spelled."""
        return any(name != name.swapcase() and self._stat(name.swapcase()) for name in self.found)

    def _stat(self, name: str) -> FileStat | None:
        file = self.location.sibling(name)
        return fs.find(file) or (_DANGLING_LINK if fs.is_link(file) else None)

    def _is_related(self, file: str) -> bool:
        file = staged_for(file) or file
        return file in self.formats or bool(self._format_of(file)) or journal.is_journal_of(self.location.name, file)

    def _format_of(self, shard: str) -> WritableFormat | None:
        """The format in which this checkpoint could have a shard of that name, or None."""
        return next((format for format, pattern in self._patterns.items() if pattern.fullmatch(shard)), None)

    def existing(self, names: Iterable[str]) -> dict[str, FileStat]:
        """Those of these names, of records or shards, that a file or a directory has."""
        wanted = list(names)
        if self._is_listed:
            stats = list(map(self._listed.get, wanted))
        else:
            stats = parallel.mapped(self._stat, wanted, parallel.for_requests(self.location))
        return {name: stat for name, stat in zip(wanted, stats, strict=True) if stat}

    def files_among(self, names: Iterable[str]) -> dict[str, FileStat]:
        """As `existing`, but without directories."""
        return {name: stat for name, stat in self.existing(sorted(names)).items() if not stat.is_directory}

    @property
    def shards(self) -> set[str]:
        """The names of the shards that the records list."""
        return {shard for record in self.records.values() for shard in record.shards}

    @property
    def staging_files(self) -> dict[str, FileStat]:
        """The temporary files that were on their way to one of this checkpoint's names."""
        return {name: stat for name, stat in self._listed.items() if staged_for(name) and not stat.is_directory}

    def generation_of(self, shard: str) -> int:
        """The generation in a shard's name, or 0 if this checkpoint could have no such shard."""
        owner = self._format_of(shard)
        return owner.generation_of(shard) if owner else 0

    def named_as_shards_of(self, record: str) -> set[str]:
        """The files that only their names connect with a record."""
        if not self._is_listed:
            self._list_everything()
        format = self.formats[record]
        return set(self.files_among(name for name in self._listed if format and self._format_of(name) is format))

    def companions(self) -> list[Location]:
        """The files that go with the checkpoint though no record lists them, such as TensorFlow 1's graph."""
        kinds = (self.formats[record] or formats.DEFAULT for record in self.records)
        suffixes = {suffix for kind in kinds for suffix in kind.companions}
        return list(filter(fs.find, map(self.location.plus, suffixes)))

    @property
    def has_unrelated_layouts(self) -> bool:
        """Whether several checkpoints share the name, and no journal shows that a save of ours left them so.

        transformers leaves `model.safetensors` beside the set that follows it, and an index beside the file.
        """
        return len(self.records) > 1 and not self.journals

    def files(self) -> list[Location]:
        """The files that removing the checkpoint would delete, with the journals of any change that has crashed."""
        damaged = (name for name, record in self.records.items() if record.is_damaged)
        shards = self.shards.union(*map(self.named_as_shards_of, damaged))
        names = [*self.records, *self.files_among(shards), *(each.file for each in self.journals)]
        return [*map(self.location.sibling, names), *self.companions()]

    def most_private_file(self) -> Location | None:
        """The existing checkpoint's file with the strictest permissions, or None if there is no checkpoint."""
        files = map(self.location.sibling, sorted([*self.records, *self.files_among(self.shards)]))
        return min(files, key=lambda file: file.backend.openness(file.path), default=None)

    def _read_journals(self) -> list[Journal]:
        """Reads the journals. Each can speak only for files that are named as this checkpoint's shards."""
        location = self.location
        files = [name for name in self._listed if journal.is_journal_of(location.name, name)]
        found = parallel.mapped(functools.partial(journal.read, location), files, parallel.for_requests(location))
        return [each._replace(shards=frozenset(filter(self._format_of, each.shards))) for each in found if each]

    def _read_record(self, name: str) -> Record | None:
        """Reads the file of that name as a record. None if it is something else."""
        format, version = self.formats[name], self.found[name]
        if version.is_directory or not isinstance(format, WritableFormat | None):
            return None
        if format is None and formats.by_suffix(name):
            return Record(version)  # the user has named this very file
        if file := self._opened.pop(name, None) or fs.open_if_file(self.location.sibling(name)):
            with file, contextlib.suppress(InvalidArgumentError):
                return self._read_index(file, format, version) if format else self._read_one_file(file, version)
        return None

    def _read_one_file(self, file: RandomAccessFile, version: FileStat) -> Record | None:
        format = formats.by_content(file)
        if format and format.is_native:
            with contextlib.suppress(*_UNREADABLE), format.open_file(file) as reader:
                if not reader.holds_other_files:
                    return Record(version)
        self.is_name_replaceable = format.is_native if format else not file.size
        return None

    def _read_index(self, file: RandomAccessFile, format: WritableFormat, version: FileStat) -> Record | None:
        try:
            listed = format.listed_shards(file)
        except _UNREADABLE:  # without shards, nothing shows that it ever was an index
            return Record(version, is_damaged=True) if self.named_as_shards_of(file.location.name) else None
        # An index that was copied or edited may list the shards of another name, which are not ours to delete.
        own = frozenset(filter(self._format_of, listed))
        self.borrowed.update(set(listed) - own)
        return Record(version, own)


def _prefixes(location: Location) -> list[str]:
    """How a checkpoint's names begin, its journals' last. Staging files, if there are any, begin in too many ways."""
    name = location.name
    if not location.backend.guarantees.atomic_upload:
        return [""]
    return [name.partition(".")[0] or name, journal.lock_name(name)]


def _as_stored(location: Location, listings: list[Listing]) -> Location:
    """Gives the location in the letter case of its files: where case is ignored, `model` may be stored as `Model`.

    A record's spelling counts, and failing that a journal's. A lock has only that of the caller who made it.
    """
    name, folded = location.name, location.name.lower()
    files = sorted(file for listing in listings for file in listing.files if folded in file.lower())
    listed = {*files, *(each for listing in listings for each in listing.directories)}
    of_records = [(file, records.checkpoint_name(file)) for file in files]
    of_journals = [(file, each) for file in files if journal.is_journal_of(each := fs.claimed_name(file) or "", file)]
    for file, stored in (*of_records, *of_journals):
        if stored == name:
            break
        as_given = file.replace(stored, name, 1)
        if stored.lower() == folded and as_given not in listed and fs.find(location.sibling(as_given)):
            return location.sibling(stored)
    return location


def without_lock(location: Location) -> Inventory:
    """Takes an inventory without the lock. A lock's file on a disk may be from a crash, so it is then thorough."""
    has_crashed = not location.is_remote and fs.find(location.sibling(journal.lock_name(location.name))) is not None
    return Inventory(location, thorough=has_crashed)


def leftovers_in(directory: Location, files: Collection[str]) -> dict[str, int]:
    """Of a directory's files, those that saves have left unfinished, with their sizes. A running save's count too.

    They are files on their way to a name, and shards that a journal lists and no record does.
    """
    left = set(filter(staged_for, files))
    for name in set(filter(None, map(fs.claimed_name, files))):
        found = Inventory(directory.child(name), thorough=True)
        if not any(record.is_damaged for record in found.records.values()):  # which may list any of them
            left |= journal.shards_in(found.journals).intersection(files) - found.shards
    names = sorted(left)
    stats = parallel.mapped(lambda name: fs.find(directory.child(name)), names, parallel.for_requests(directory))
    return {name: stat.length for name, stat in zip(names, stats, strict=True) if stat}
