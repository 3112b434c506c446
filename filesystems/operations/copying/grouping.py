"""Finds the checkpoints among the files of a copy, so that each can arrive whole. It only reads."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import posixpath
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager

from ...core import parallel
from ...core.location import Location
from ...errors import DataLossError, ReplacedError
from ...streams.reading import RandomAccessFile
from .. import layouts
from .transfer import FileCopy


@dataclasses.dataclass(eq=False)
class Checkpoint:
    """A checkpoint of the source, and what the target has under its name. All names are those within the target."""

    top: Location  # of the target
    records: dict[str, FileCopy]  # one, unless several share a shard, as ONNX models may. The highest in the tree first
    shards: dict[str, FileCopy]
    changed: set[str]  # those of both that the target lacks, or has with other bytes
    missing: set[str]  # shards that a record needs, and that the source lacks
    is_readable: bool  # if not, it is no record, or a damaged one, or it has changed since the listing
    needs: Collection[str] = ()  # for a step that is stored as differences, the records of the steps before it
    in_use: set[str] = dataclasses.field(default_factory=set)  # what the target's records of the same names list
    superseded: set[str] = dataclasses.field(default_factory=set)  # those of them that nothing needs afterwards

    @property
    def name(self) -> str:
        """The name of its first record."""
        return next(iter(self.records))

    @property
    def files(self) -> dict[str, FileCopy]:
        """Its shards, and then its records."""
        return self.shards | self.records


class Records:
    """Finds the records among the files of a tree, and reads what they list."""

    def __init__(self, files: Collection[str], opened: layouts.Opener) -> None:
        self._opened = opened
        self.needs: dict[str, Collection[str]] = {}  # of each record that has been read, as `layouts.needs_of` gives
        self.names = set(filter(layouts.kind_of, files))
        self.named_shards: dict[str, list[str]] = collections.defaultdict(list)  # by record, whether it exists or not
        for file in files:
            for record in layouts.records_of(file):
                self.named_shards[record].append(file)
        self._listing_any_name: dict[str, list[str]] = collections.defaultdict(list)  # by directory
        for record in self.names:
            if layouts.may_list_any_name(record, has_named_shards=record in self.named_shards):
                self._listing_any_name[posixpath.dirname(record)].append(record)

    def around(self, files: Iterable[str]) -> set[str]:
        """Gives the records that are among these files, or that may list one. Only they need be read."""
        records, directories = set[str](), set[str]()
        for file in files:
            records |= self.names.intersection([file, *layouts.records_of(file)])
            if layouts.stage(file) is layouts.Stage.DATA:
                directories.update(layouts.directories_above(file))
        return records.union(*(self._listing_any_name.get(directory, ()) for directory in directories))

    def read(self, record: str) -> tuple[dict[str, bool], bool]:
        """Gives a record's shards, each with whether it must exist, and whether the record could be read.

        A file that is no record has no shards.
        """
        try:
            with self._opened(record) as file:
                self.needs[record] = layouts.needs_of(record, file)
                return layouts.shards_of(record, file), True
        except DataLossError:
            return {}, False
        except (FileNotFoundError, ReplacedError):  # its copy will fail, and what may be its shards must wait with it
            return dict.fromkeys(self.named_shards.get(record, ()), True), False

    def listing(self, files: Collection[str], but: Container[str]) -> dict[str, set[str]]:
        """Gives the records that list some of these files, each with those that it lists. It skips those in `but`."""
        answers = {record: self.read(record) for record in sorted(self.around(files)) if record not in but}
        listed = {
            record: set(filter(files.__contains__, each)) for record, (each, was_read) in answers.items() if was_read
        }
        return {record: shards for record, shards in listed.items() if shards}


def _join_sharing(checkpoints: list[Checkpoint]) -> list[Checkpoint]:
    """Merges checkpoints that share a file, since a shard can change only together with all records that list it."""
    owners: dict[str, Checkpoint] = {}
    for each in checkpoints:
        for other in {owners[name] for name in each.files if name in owners}:
            each.records = dict(sorted((each.records | other.records).items(), key=lambda item: item[0].count("/")))
            each.shards |= other.shards
            each.changed |= other.changed
            each.missing |= other.missing
            each.is_readable &= other.is_readable
        owners |= dict.fromkeys(each.files, each)
    return list(dict.fromkeys(owners.values()))


def checkpoints_among(
    copies: Mapping[str, FileCopy],
    changed: Container[str],
    wanted: Collection[str],
    top: Location,
    present: Collection[str],
) -> list[Checkpoint]:
    """Gives the source's checkpoints of several files that one of the files `wanted` may belong to.

    `copies` has all the source's files, by their names within the target `top`, which has the files `present`.
    """
    if not wanted:
        return []
    ours, theirs = Records(copies, lambda name: copies[name].opened()), Records(present, layouts.opener_in(top))

    def of_source(record: str) -> Checkpoint:
        listed, is_readable = ours.read(record)
        shards = {name: copies[name] for name in listed if name in copies}
        missing = {name for name, is_needed in listed.items() if is_needed and name not in copies}
        differing = {name for name in (*shards, record) if name in changed}
        return Checkpoint(
            top, {record: copies[record]}, shards, differing, missing, is_readable, ours.needs.get(record, ())
        )

    def look_at_target(checkpoint: Checkpoint) -> None:
        """Fills in `in_use` and `superseded`, from the target's records of the same names."""
        if not checkpoint.changed:
            return
        for record in theirs.names.intersection(checkpoint.records):
            listed, is_readable = theirs.read(record)
            checkpoint.in_use.update(listed)
            if is_readable and checkpoint.is_readable:  # a shard under any other name may be another checkpoint's too
                own = listed.keys() & theirs.named_shards.get(record, ())
                checkpoint.superseded |= {name for name in own if name not in copies} - checkpoint.missing

    records = sorted(ours.around(wanted))
    threads = max([parallel.for_requests(copies[record].source) for record in records], default=1)
    checkpoints = _join_sharing(parallel.mapped(of_source, records, threads))
    parallel.for_each(look_at_target, checkpoints, parallel.for_requests(top))
    superseded = {name for each in checkpoints for name in each.superseded}
    borrowed = set[str]().union(*theirs.listing(superseded, but=copies).values())
    for each in checkpoints:
        each.superseded -= borrowed
    return [each for each in checkpoints if each.shards or each.missing or each.in_use]


def older_layouts(copies: Mapping[str, FileCopy], top: Location, present: Collection[str]) -> Iterator[str]:
    """Yields the files that only the target `top` has, and that a reader would prefer to a checkpoint among `copies`.

    For example, an old `model.safetensors` would hide a new `model.safetensors.index.json` and its shards.
    """

    def opened(name: str) -> AbstractContextManager[RandomAccessFile]:
        return copies[name].opened()

    only_theirs = {name for name in present if name not in copies}
    if not only_theirs:
        return
    for name in copies:
        whole = layouts.checkpoint_of(name)
        bundle, *indexes = layouts.records_for(whole)
        readers_order = [bundle, whole, *indexes]
        preferred = only_theirs.intersection(itertools.takewhile(name.__ne__, readers_order))  # those before `name`
        older = [other for other in preferred if other == whole or layouts.is_record(other, layouts.opener_in(top))]
        if older and (layouts.is_intact(name, copies, opened) if name == whole else layouts.is_record(name, opened)):
            yield from older
