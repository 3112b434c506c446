"""Reads a patch as the whole version that it gives.

A patch is a bundle in which a piece may be shorter than its shape says. It then holds the piece's difference from the
version before, and nothing if it has not changed. Its extras name its *chain*: a whole checkpoint beside it, and each
patch since. Its header has a version that makes every other reader of bundles refuse it.
"""

from __future__ import annotations

import functools
import re
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from filesystems import internal as fs
from filesystems.errors import DataLossError, ReplacedError
from filesystems.internal import FileStat, RandomAccessFile, described, parallel

from ...core import boxes
from ...core.boxes import Box
from ...core.dtypes import Array
from ..shared import digests
from ..shared.decoding import stored_runs
from ..shared.extras import Extras
from ..shared.reader import Decoder, Extent, Piece, Reader
from . import differences
from .index import INDEX_SUFFIX, PATCH_KEY
from .reader import BundleReader

NEEDS_ITS_CHAIN = "it is a patch, which needs the versions before it: convert it, or copy its whole directory"
_WINDOW_BYTES = 4 << 20
_WINDOWS = 4  # that are kept of each patch


class Link(NamedTuple):
    """A version that a patch needs. Its sequence tells it from any other that has had the name."""

    name: str
    sequence: int


class Stored(NamedTuple):
    """Bytes of one checkpoint of the chain."""

    reader: BundleReader
    extent: Extent


def sequence_in(extras: Extras) -> int | None:
    """Gives a step's place in the order of its run's commits, if it has one."""
    run = extras.get("run")
    sequence = run.get("sequence") if isinstance(run, dict) else None
    return sequence if type(sequence) is int else None


def chain_in(extras: Extras) -> tuple[Link, ...]:
    """Gives the versions that a checkpoint needs, oldest first; none for a whole one."""
    if PATCH_KEY not in extras:
        return ()
    try:
        chain = tuple(map(Link._make, extras[PATCH_KEY]))
        if chain and all(re.fullmatch(r"[\w-]+", name) and type(sequence) is int for name, sequence in chain):
            return chain
    except TypeError:
        pass
    raise DataLossError("its list of the versions that it is a patch of is malformed")


class PatchReader(Reader):
    """Reads a patch, and applies its differences to the versions before it.

    The chain is opened only when a tensor needs it, and only as far as `history` is asked to go.
    """

    format = "patch"

    def __init__(self, own: BundleReader) -> None:
        super().__init__(own.record)
        self._own, self.chain = own, chain_in(own.extras)
        self.location, self.data_files, self.extras, self.specs = own.location, own.data_files, own.extras, own.specs
        self.block_crcs, self.fingerprint = own.block_crcs, own.fingerprint
        self._links: dict[Link, BundleReader] = {}
        self._linking, self._fetching = threading.Lock(), threading.Lock()
        self._window = functools.lru_cache(_WINDOWS * len(self.chain))(_read_window)
        self._extents_of = functools.cache(_extents_by_box)
        for name in self.specs:
            pieces = [self._as_patched(name, piece) for piece in own.pieces_of(name)]
            if name in own.extents and pieces[0].extent:
                self.extents[name] = own.extents[name]
            else:
                self.pieces[name] = pieces

    def _is_difference(self, name: str, box: Box, extent: Extent | None) -> bool:
        return extent is not None and extent.size < boxes.volume(box) * self.specs[name].dtype.itemsize

    def _as_patched(self, name: str, piece: Piece) -> Piece:
        if piece.extent and self._is_difference(name, piece.box, piece.extent):
            return Piece(piece.box, decoder=Decoder(piece.extent.file, functools.partial(self._runs, name, piece.box)))
        return piece

    # The chain

    def _opened(self, links: tuple[Link, ...]) -> list[BundleReader]:
        def open_link(link: Link) -> None:
            if link not in self._links:
                self._links[link] = self._open_link(link)

        with self._linking:
            if missing := [link for link in links if link not in self._links]:
                parallel.for_each(open_link, missing, parallel.for_requests(self.location))
        return [self._links[link] for link in links]

    def _open_link(self, link: Link) -> BundleReader:
        record = self.location.sibling(link.name + INDEX_SUFFIX)
        self.folder.require_inside(record)
        fault, sequence = "is gone", None
        if file := fs.open_if_file(record):
            try:
                with file:  # all of it is read now
                    reader = BundleReader(file)
                if (sequence := sequence_in(reader.extras)) == link.sequence:
                    if link != self.chain[0]:  # the patches share one allowance
                        reader.most_open_files = self.most_open_files // len(self.chain)
                    return reader
                fault = "has been replaced"
            except DataLossError as error:
                fault = f"is damaged: {error.message}"
        self.require_unchanged()
        is_overtaken = self.stands_for_run and (sequence or 0) > (sequence_in(self.extras) or 0)
        cause = f"it is a patch, and needs {link.name} beside it, which {fault}"
        raise described((ReplacedError if is_overtaken else DataLossError)(cause), "read", self.location)

    def history(self, name: str, box: Box, since: int = 0) -> tuple[Stored | None, list[Stored]]:
        """Finds a piece's last whole copy, and each difference after that, from the version `chain[since]` on.

        With a `since` above 0 there may be no whole copy. The differences are then from the version before that one.
        """
        found: list[Stored] = []
        for reader in self._newest_first(since):
            extent = self._extents_of(reader, name).get(box)
            if extent is None or reader.specs[name] != self.specs[name]:
                break
            if not self._is_difference(name, box, extent):
                return Stored(reader, extent), found[::-1]
            if extent.size:  # an empty difference means no change
                found.append(Stored(reader, extent))
        else:
            if since:
                return None, found[::-1]
        raise described(
            DataLossError(f"tensor {name!r} is a difference from one that is not stored"), "read", self.location
        )

    def _newest_first(self, since: int) -> Iterator[BundleReader]:
        yield self._own
        yield from reversed(self._opened(self.chain[since:]))

    # Values

    def require_backed(self, name: str, piece: Piece) -> None:
        if piece.extent or not self.specs[name].dtype.is_raw:
            return self._own.require_backed(name, piece)
        if whole := self.history(name, piece.box)[0]:
            whole.reader.require_present(name, whole.extent)

    def _runs(self, name: str, box: Box, verify: bool) -> Iterator[Array]:
        dtype, shape, _ = self.specs[name]
        (whole, later), bits = self.history(name, box), differences.bits_type(dtype)
        if whole is None or bits is None:
            raise DataLossError("its type has no differences")
        changes = [differences.decode(self._read(each), bits, boxes.volume(box)) for each in later]
        step = max(differences.BLOCK * dtype.itemsize, self.record.request_bytes)
        blocks = differences.in_blocks(stored_runs(*whole, step, verify=False), bits)
        found = digests.new_hash(dtype, shape)
        for block in differences.applied(blocks, changes):
            if verify:
                found.update(block)
            yield block
        if verify and found.hexdigest() != digests.of_piece(self, name, box):
            raise DataLossError(f"its hash does not match, so {whole.reader.location.name} or a later patch is damaged")

    def _read(self, stored: Stored) -> Array:
        """A difference, verified. They are small, so neighbours come with one request."""
        reader, (number, offset, size, crc) = stored
        first, last = offset // _WINDOW_BYTES, (offset + size - 1) // _WINDOW_BYTES
        with self._fetching:
            windows = [memoryview(self._window(reader, number, each)) for each in range(first, last + 1)]
        windows[0] = windows[0][offset % _WINDOW_BYTES :]
        data = np.concatenate([np.frombuffer(window[:size], np.uint8) for window in windows])[:size]
        if self.crc.update(data) != crc:
            raise DataLossError(f"the checksum of its difference in {reader.data_files[number].name} does not match")
        return data

    # Its own files

    def total_bytes(self) -> int:
        """Gives the size of what the patch stores, and not of the tensors that it gives."""
        shards = self._own.shards_as_written()
        return sum(entry.size for _, entries in shards for entry in entries)

    def file(self, number: int) -> RandomAccessFile:
        return self._own.file(number)

    def will_read(self, numbers: Iterable[int]) -> None:
        self._own.will_read(numbers)

    def take_versions(self, listed: Mapping[str, FileStat]) -> None:
        self._own.take_versions(listed)

    def require_unchanged(self) -> None:
        self._own.require_unchanged()

    def close(self) -> None:
        self._window.cache_clear()
        for reader in (self._own, *self._links.values()):
            reader.close()


def _extents_by_box(reader: BundleReader, name: str) -> dict[Box, Extent | None]:
    return {piece.box: piece.extent for piece in reader.pieces_of(name)}


def _read_window(reader: BundleReader, number: int, window: int) -> bytearray:
    file = reader.file(number)
    return file.read(window * _WINDOW_BYTES, max(0, min(_WINDOW_BYTES, file.size - window * _WINDOW_BYTES)))
