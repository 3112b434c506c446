"""Implements a manager's `dedupe` in a group. Rank 0 finds the unchanged files, and their writers share them."""

from __future__ import annotations

import contextlib
import functools
import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from filesystems import internal as fs
from filesystems.errors import DataLossError
from filesystems.internal import FileStat, Location, RandomAccessFile

from ...core.checksum import crc32c
from ...core.notices import warn
from ...core.tensors import BLOCK_BYTES
from ...formats.shared.digests import OF_PIECES, label, stored_in
from ...formats.shared.reader import Extent, Reader
from .. import dedupe
from ..plan import Plan
from .pieces import Piece


class Unit(NamedTuple):
    """What lies in one file as a whole: a piece in a bundle, and a tensor in safetensors."""

    name: str  # a label, which tells the pieces of one tensor apart
    nbytes: int
    pieces: Sequence[Piece]

    @classmethod
    def of_piece(cls, piece: Piece) -> Unit:
        return cls(label(piece.name, piece.offer.cut), piece.nbytes, [piece])

    @classmethod
    def of_tensor(cls, pieces: Sequence[Piece]) -> Unit:
        return cls(label(pieces[0].name, None), sum(piece.nbytes for piece in pieces), pieces)


class Shared(NamedTuple):
    """A file of the step before."""

    source: dict[str, Any]  # what `share` needs
    written: Any  # as the format's `write_file` gave it


class Base:
    """Rank 0's view of the step before. `digests` has, for each rank, those of its offers."""

    def __init__(
        self, plan: Plan, reuse: dedupe.Reuse, location: Location | None, digests: Sequence[Sequence[str | None]]
    ) -> None:
        self._plan, self._reuse, self._location, self._digests = plan, reuse, location, digests
        self._opened = contextlib.ExitStack()
        self._new: dict[str, str] = {}
        self.new_digests = {OF_PIECES: self._new, "durable": plan.options.durable}  # filled by `lay_out`

    def __enter__(self) -> Self:
        self._old: dict[str, str] = {}
        self._files: dict[str, tuple[int, list[str], Any]] = {}  # by the first of their units
        self._reader = None
        with dedupe.suppressing_a_bad_base():
            if self._reuse.is_worth_trying and (reader := dedupe.open_base(self._location, self._opened)):
                self._reader, self._old = reader, stored_in(reader, OF_PIECES)
                self._sources = Sources(reader, self._reuse)
                shards = dedupe.shards_to_share(reader, self._plan) if self._old else []
                # `share` checks runs of raw bytes, and so could not vouch for the file of a packed tensor.
                packed = {name for name, pieces in reader.pieces.items() if not all(each.extent for each in pieces)}
                for number, (names, written) in enumerate(shards):
                    cuts = [entry.cut for entry in written] if self._plan.format.holds_slices else [None] * len(names)
                    if (labels := list(map(label, names, cuts))) and packed.isdisjoint(names):
                        self._files[labels[0]] = number, labels, written
        return self

    def __exit__(self, *exception: object) -> None:
        self._opened.close()

    def _digest(self, unit: Unit) -> str | None:
        """One digest for a unit, from those of its pieces. None if a piece has none."""
        found = [self._digests[rank][at] for piece in unit.pieces for rank, at in list(piece.holders.items())[:1]]
        if None in found:
            return None
        if len(found) == 1:
            return found[0]
        described = sorted(zip((label("", piece.offer.cut) for piece in unit.pieces), found, strict=True))
        return hashlib.sha256(repr(described).encode()).hexdigest()[:32]

    def lay_out(self, units: list[Unit]) -> list[tuple[Sequence[Unit], Shared | None]]:
        """Puts the units into files: those of the step before in which nothing has changed, and new ones."""
        digests = {unit.name: digest for unit in units if (digest := self._digest(unit))}
        self._new |= digests
        unchanged = {name for name, digest in digests.items() if self._old.get(name) == digest}
        old_files = [self._files[unit.name] for unit in units if unit.name in self._files]
        kept, new = dedupe.lay_out(
            units, unchanged, [labels for _, labels, _ in old_files], self._plan.options.shard_bytes
        )
        shared = []
        for at, part in kept.items():
            number, _, written = old_files[at]
            shared.append((part, Shared(self._sources.of(number), written)))
        return [*shared, *((part, None) for part in new)]

    def require_unchanged(self) -> None:
        """Raises if the step before has files to share, and was replaced or removed since it was opened."""
        if self._reader and self._files:
            self._reader.require_unchanged()

    def note_saved(self, files: list[Location], outcomes: list[bool]) -> None:
        """Tells the manager's `Reuse` of the save. `outcomes` says of each file to be shared whether it was."""
        if outcomes:
            self._reuse.note_sharing(any(outcomes))
        self._reuse.note_saved(self._plan, files)


class Sources:
    """Describes the files of an open step as `share` needs them, in plain values that can go to another rank."""

    def __init__(self, reader: Reader, reuse: dedupe.Reuse) -> None:
        self._reader, self._reuse = reader, reuse

    def of(self, number: int) -> dict[str, Any]:
        """Describes one data file: its name, its extents with their CRCs, and the version known to be sound, if any."""
        name = self._reader.data_files[number].name
        extents = sorted((each.offset, each.size, each.crc) for each in self._extents.get(number, ()))
        return {"name": name, "extents": extents, "sound": _version_of(self._reuse.sound_version(name))}

    @functools.cached_property
    def _extents(self) -> dict[int, set[Extent]]:
        by_file: dict[int, set[Extent]] = {}
        for name in self._reader.specs:
            for extent in filter(None, (piece.extent for piece in self._reader.pieces_of(name))):
                by_file.setdefault(extent.file, set()).add(extent)
        return by_file


def share(source: dict[str, Any], target: Location, like: Location | None, durable: bool) -> bool:
    """Makes `target` from a file of the step before. False if that is not intact, or the store cannot link or copy.

    A local file is read each time, since a disk may rot in silence. A remote one, once for each version.
    """
    location = target.sibling(source["name"])
    try:
        if not source["sound"] or source["sound"] != _version_of(fs.find(location)):
            with RandomAccessFile(location) as file:
                if not all(_holds(file, *extent) for extent in source["extents"]):
                    raise DataLossError(f"{location} does not have its checksums")
        return fs.duplicate(location, target, like=like, durable=durable, through_client=False)
    except (DataLossError, FileNotFoundError) as error:
        warn(f"a damaged shard is written anew, but the steps that share it stay damaged: {error}")
        return False


def _version_of(stat: FileStat | None) -> str | None:
    return None if stat is None or stat.version is None else f"{stat.length} {stat.version!r}"


def _holds(file: RandomAccessFile, offset: int, size: int, crc: int) -> bool:
    """Whether the file has this range, and its bytes have this CRC."""
    if offset + size > file.size:
        return False
    found = 0
    for start in range(offset, offset + size, BLOCK_BYTES):
        found = crc32c(file.read(start, min(BLOCK_BYTES, offset + size - start)), found)
    return found == crc
