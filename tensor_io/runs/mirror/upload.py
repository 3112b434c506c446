"""Commits one step in the mirror, from its files in the first tier, and verifies them on the way.

Shards are copied byte for byte. The record is written anew, since it holds the retention options of its own run. In a
group, rank 0 has the commit, and each rank copies its share of the shards.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any

from filesystems import internal as fs
from filesystems.errors import FailedPreconditionError, ReplacedError
from filesystems.internal import Location, described

from ... import formats
from ...core.tensors import Tensor
from ...formats.bundle.patch import sequence_in
from ...formats.shared import digests
from ...formats.shared.extras import Extras
from ...formats.shared.reader import Extent, Reader
from ...read import streaming
from ...read.ranges import require_crc
from ...storage import records
from ...storage.commit import Commit
from ...write import dedupe
from ...write.copies import unless_replaced
from ...write.group import shared_files
from ...write.options import SaveOptions
from ...write.plan import Plan, write_alone
from ...write.shards import require_visible
from ..saver import Saver

Orders = dict[str, Any]  # what rank 0 tells the others, as JSON


def open_step(location: Location, sequence: int | None) -> Reader:
    """Opens the step that was committed with this sequence. Gives ABORTED if it has been pruned or replaced."""
    if reader := records.open_named(location, native_only=True):
        if sequence_in(reader.extras) == sequence:
            reader.describe()
            return reader
        reader.close()
    raise described(ReplacedError("the step was pruned or replaced before its upload"), "read", location)


class Upload:
    """Rank 0's side. `begin`, then `send_shards` on every rank, then `finish`. `opened` holds the commit meanwhile."""

    def __init__(self, source: Reader, mirror: Saver, opened: contextlib.ExitStack) -> None:
        self._source, self._mirror, self._opened = source, mirror, opened
        if source.format not in formats.WRITABLE:
            raise FailedPreconditionError(f"{source.location} is a {source.format}: copy its whole directory with sync")
        self._format = formats.WRITABLE[source.format]
        self._plan = Plan(mirror.directory.child(source.location.name), self._format, SaveOptions())
        self._plan.run, self._plan.has_seen_directory = mirror.directory, mirror.index.has_seen_files
        self._commit: Commit | None = None
        self._base: Reader | None = None

    def begin(self) -> Orders:
        """Claims the step's name in the mirror. A step of one file has no shards to hand out, and is sent here."""
        source = self._source
        for error in source.broken.values():
            raise error
        if source.files() == [source.record.location]:
            self._send_only_file()
            return {"shards": []}
        self._commit = self._opened.enter_context(self._plan.new_commit())
        self._commit.begin(self._format, len(source.data_files), limits=[source.record.location])
        self._extras = source.extras | self._place()
        self._places, like = self._commit.hand_out()
        self._shared = self._shards_to_share()
        return {
            "step": source.location.name,
            "sequence": source.extras["run"]["sequence"],
            "like": like and like.name,
            "shards": [(place.name, self._shared.get(number)) for number, place in enumerate(self._places)],
        }

    def _place(self) -> Extras:
        """The step's place in the mirror: that run's policy and origin, but its own sequence and metrics."""
        own, name, mirror = self._source.extras["run"], self._plan.location.name, self._mirror
        placed = fs.rereading(
            lambda: mirror.place_in_run(mirror.index.scan(), name, own["step"], {}, own["sequence"], SaveOptions())
        )
        return {"run": placed["run"] | {key: own[key] for key in ("sequence", "metrics", "plain") if key in own}}

    def _send_only_file(self) -> None:
        """Its record is the file itself, so its tensors are streamed into a new one."""
        source, ties = self._source, self._source.ties()
        names = [name for name in source.specs if name not in ties]
        streams = streaming.Streams(source, names)
        is_compressed = source.format == "npz" and any(
            piece.decoder for each in source.pieces.values() for piece in each
        )
        plan = dataclasses.replace(
            self._plan,
            format=self._format.with_compression() if is_compressed else self._format,
            tensors=[Tensor(name, *source.specs[name], functools.partial(streams.chunks, name)) for name in names],
            extras=source.extras,
            late_extras=self._place,
        )
        write_alone(plan)

    def _shards_to_share(self) -> dict[int, Any]:
        """With `dedupe`: the shards that the mirror's last step has too, each with what `shared_files.share` needs."""
        reuse = self._mirror.reuse
        if not (reuse and reuse.is_worth_trying and "digests" in self._source.extras):
            return {}
        with dedupe.suppressing_a_bad_base():
            self._base = base = dedupe.open_base(self._mirror.step_to_share(), self._opened)
            if base and base.format == self._source.format:
                theirs = {content: number for number, content in _contents(base).items()}
                sources = shared_files.Sources(base, reuse)
                ours = _contents(self._source).items()
                return {number: sources.of(theirs[content]) for number, content in ours if content in theirs}
        return {}

    def finish(self, shared_by_rank: list[list[int]]) -> None:
        """Writes the record, once every rank has sent its shards."""
        source, commit, reuse = self._source, self._commit, self._mirror.reuse
        if commit is None:
            return
        commit.writers_have_stopped()
        with unless_replaced([source]):
            require_visible(self._places, [fs.stat(file).length for file in source.data_files])
        for reader in filter(None, (source, self._base if self._shared else None)):
            reader.require_unchanged()
        written = [each for _, each in source.shards_as_written()]
        files = commit.finish(self._plan.record_of(commit, written, self._extras))
        if reuse and "digests" in source.extras:
            if self._shared:
                reuse.note_sharing(any(shared_by_rank))
            reuse.note_saved(self._plan, files)

    def note_all_stopped(self) -> None:
        """After a failure of which every rank has told, so that the commit need not keep its journal."""
        if self._commit:
            self._commit.writers_have_stopped()


def _contents(reader: Reader) -> dict[int, Hashable]:
    """For each shard that could be shared, a value that is equal only for a shard with the same bytes."""
    contents: dict[int, Hashable] = {}
    for number, (names, written) in enumerate(reader.shards_as_written()):
        pieces = [(name, piece) for name in dict.fromkeys(names) for piece in reader.pieces_of(name)]
        if names and all(piece.extent for _, piece in pieces):  # or `shared_files.share` could not verify it
            own = [(name, piece) for name, piece in pieces if piece.extent and piece.extent.file == number]
            found = tuple(digests.of_piece(reader, name, piece.box) for name, piece in own)
            if all(found):
                contents[number] = found, repr(written)
    return contents


def send_shards(
    orders: Orders, first_tier: Location, mirror: Location, rank: int, size: int, pause: Callable[[], object]
) -> list[int]:
    """Copies this rank's shards, and gives the numbers of those that the mirror's store has copied by itself."""
    shards = orders["shards"]
    numbers = [number for number in range(len(shards)) if number * size // len(shards) == rank]
    if not numbers:
        return []
    like, shared = orders["like"] and mirror.child(orders["like"]), []
    with open_step(first_tier.child(orders["step"]), orders["sequence"]) as source, unless_replaced([source]):
        checks = _checks_of(source, numbers)
        for number in numbers:
            name, to_share = shards[number]
            if to_share and shared_files.share(to_share, mirror.child(name), like, durable=True):
                shared.append(number)
                continue
            check = checks[number]
            fs.duplicate(
                source.data_files[number],
                mirror.child(name),
                durable=True,
                like=like,
                on_chunk=check.add,
                on_bytes=lambda _: pause(),
            )
            check.finish()
    fs.sync_dir(mirror)
    return shared


class _ShardCheck:
    """Verifies a shard from the chunks in which it is copied."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self.extents: dict[Extent, str] = {}  # the runs of raw bytes that have yet to pass, each with its tensor
        self.others: list[Callable[[], object]] = []  # these read and verify the rest, such as strings
        self._offset = self._crc = 0

    @functools.cached_property
    def _waiting(self) -> list[Extent]:
        return sorted((extent for extent in self.extents if extent.size), reverse=True)

    def add(self, chunk: bytes | bytearray) -> None:
        start, view = self._offset, memoryview(chunk)
        self._offset += len(view)
        while self._waiting and (extent := self._waiting[-1]).offset < self._offset:
            stop = extent.offset + extent.size
            self._crc = self._reader.crc.update(view[max(extent.offset - start, 0) : stop - start], self._crc)
            if stop > self._offset:
                return
            require_crc(self._reader, self.extents[extent], self._waiting.pop(), self._crc)
            self._crc = 0

    def finish(self) -> None:
        for extent in self._waiting:
            raise self._reader.damage(self.extents[extent], extent.file, "the file is truncated")
        for check in self.others:
            check()


def _checks_of(reader: Reader, numbers: list[int]) -> dict[int, _ShardCheck]:
    checks = {number: _ShardCheck(reader) for number in numbers}
    for name in reader.specs:
        for piece in reader.pieces_of(name):
            if piece.extent and piece.extent.file in checks:
                checks[piece.extent.file].extents[piece.extent] = name
            elif piece.decoder and piece.decoder.file in checks:
                checks[piece.decoder.file].others.append(functools.partial(streaming.check, reader, name))
    return checks
