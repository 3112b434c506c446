"""Opens a bundle: reads its index, and checks that the entries make sense together."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from filesystems.errors import DataLossError
from filesystems.internal import RandomAccessFile

from ...core import boxes, limits
from ...core.boxes import Box, Cut
from ...core.columns import rows_of
from ...core.dtypes import STRING, VARIANT, Array
from ..shared.base import Entry
from ..shared.reader import Decoder, Extent, Piece, Reader, Spec
from . import messages
from .index import INDEX_SUFFIX, PATCH_KEY, Columns, decode_entries, decode_header, encode_index
from .strings import check_variants, decode_strings
from .table import Table


class _Stored(NamedTuple):
    """A piece of a tensor that is not one little-endian run."""

    cut: Cut | None
    box: Box
    extent: Extent


def _tensor_names(keys: list[bytes], columns: Columns) -> list[str]:
    """For each row, the name of the tensor that it is, or is a slice of."""
    names = dict(zip(keys, messages.decode_names(keys), strict=True))
    for row, slices in columns.slices.items():
        cuts = (messages.decode_cut(message, columns.specs[row].shape)[0] for message in slices)
        names |= {messages.slice_key(keys[row], cut): names[keys[row]] for cut in cuts}
    return [names[key] for key in keys]


def _check_layout(
    keys: list[bytes], columns: Columns, shard_count: int, ties: dict[str, str], is_patch: bool
) -> list[int]:
    """Checks the entries' places and sizes, and gives the rows in the order of their bytes, which is as saved."""
    shards, offsets, sizes = columns.shards, columns.offsets, columns.sizes
    has_bytes = np.ones(len(keys), bool)
    has_bytes[list(columns.slices)] = False
    expected = np.array([spec.nbytes if spec.dtype.is_raw else -1 for spec in columns.specs], np.int64)
    order = np.lexsort((sizes, offsets, shards))
    filled = order[(has_bytes & (sizes > 0))[order]]
    before, after = filled[:-1], filled[1:]
    overlapping = np.zeros(len(keys), bool)
    overlapping[after] = (shards[before] == shards[after]) & (offsets[before] + sizes[before] > offsets[after])
    if ties and overlapping.any():
        first_names = np.array([ties.get(name, name) for name in _tensor_names(keys, columns)], object)
        is_alike = (offsets[before] == offsets[after]) & (sizes[before] == sizes[after])
        overlapping[after] &= ~(is_alike & (first_names[before] == first_names[after]))
    faults = {
        "lies in a shard that does not exist": (shards < 0) | (shards >= shard_count),
        "has an impossible offset or size": (offsets | sizes) >> 62 != 0,
        "has a size that does not fit its shape": (expected >= 0)
        & (expected < sizes if is_patch else expected != sizes),
        "overlaps another tensor": overlapping,
    }
    for fault, rows in faults.items():
        if (rows := rows & has_bytes).any():
            raise DataLossError(f"tensor {messages.decode_name(keys[rows.argmax()])!r} {fault}")
    rows_in_order: list[int] = order.tolist()
    return rows_in_order


class BundleReader(Reader):
    """An open bundle. It reads the whole index at once, and opens a shard only when that is needed."""

    format = "bundle"

    def __init__(self, record: RandomAccessFile) -> None:
        super().__init__(record)
        prefix = record.location.name.removesuffix(INDEX_SUFFIX)
        self.location = record.location.sibling(prefix)
        data = self.read_record(limits.INDEX_BYTES)
        keys, values = Table(lambda offset, size: memoryview(data)[offset : offset + size], len(data)).items()
        if not keys or keys[0]:
            raise DataLossError("it has no header")
        header = decode_header(values[0])
        self._generation, count, self.big_endian, self.extras = header
        self.data_files = list(map(record.location.parent.child, header.shard_names(prefix)))

        del keys[0], values[0]
        columns = decode_entries(keys, values)
        order = _check_layout(keys, columns, count, self.ties(), PATCH_KEY in self.extras)
        places = (columns.shards, columns.offsets, columns.sizes, columns.crcs)
        extents = rows_of(Extent, zip(*(column.tolist() for column in places), strict=True))
        self.block_crcs = {extents[row]: packed for row, packed in columns.block_crcs.items()}
        names = messages.decode_names(keys)
        self._stored: dict[str, list[_Stored]] = {}
        taken = self._find_slices(keys, names, columns, extents)
        if taken:
            order = [row for row in order if row not in taken]
        self.specs = {names[row]: columns.specs[row] for row in order}
        self.extents = {names[row]: extents[row] for row in order}
        self.name_as_saved()
        if not (self.big_endian or taken) and all(spec.dtype.is_raw for spec in columns.kinds):
            return
        for name, spec in self.specs.items():
            if self.big_endian or not spec.dtype.is_raw or name in self._stored:
                whole = _Stored(None, boxes.whole(spec.shape), self.extents.pop(name))
                self._describe_pieces(name, spec, self._stored.setdefault(name, [whole]))

    def _find_slices(self, keys: list[bytes], names: list[str], columns: Columns, extents: list[Extent]) -> set[int]:
        """Fills `_stored` for sliced tensors, and returns the rows that are their pieces."""
        rows = dict(zip(keys, range(len(keys)), strict=True)) if columns.slices else {}
        taken: set[int] = set()
        for row, slices in columns.slices.items():
            dtype, shape, _ = columns.specs[row]
            stored = self._stored[names[row]] = []
            for cut, box in (messages.decode_cut(message, shape) for message in slices):
                piece = rows.get(messages.slice_key(keys[row], cut))
                if piece is None or piece in taken or piece in columns.slices:
                    raise DataLossError(f"a slice of tensor {names[row]!r} is missing or repeated")
                spec = columns.specs[piece]
                if spec.dtype.number != dtype.number or spec.shape != boxes.shape_of(box):
                    raise DataLossError(f"a slice of tensor {names[row]!r} has the wrong dtype or shape")
                taken.add(piece)
                stored.append(_Stored(cut, box, extents[piece]))
        return taken

    def _describe_pieces(self, name: str, spec: Spec, stored: list[_Stored]) -> None:
        if spec.dtype.is_raw:
            stored_as = spec.dtype.storage.newbyteorder(">") if self.big_endian else None
            self.pieces[name] = [Piece(box, extent, stored_as=stored_as) for _, box, extent in stored]
            return
        self.specs[name] = spec._replace(nbytes=sum(extent.size for _, _, extent in stored))
        if spec.dtype is STRING:
            if any(boxes.volume(box) > extent.size for _, box, extent in stored):
                raise DataLossError(f"tensor {name!r} has more strings than bytes")
            self.pieces[name] = [
                Piece(box, decoder=Decoder(extent.file, functools.partial(self._strings, box, extent)))
                for _, box, extent in stored
            ]

    def _strings(self, box: Box, extent: Extent, verify: bool) -> Iterator[Array]:
        stored = self.file(extent.file).read(extent.offset, extent.size)
        yield decode_strings(stored, boxes.volume(box), extent.crc if verify else None)

    def require_backed(self, name: str, piece: Piece) -> None:
        extent = piece.extent or next(each.extent for each in self._stored[name] if each.box == piece.box)
        self.require_present(name, extent)

    def check_opaque(self, name: str) -> bool:
        spec = self.specs[name]
        if spec.dtype is not VARIANT or len(self._stored[name]) != 1:
            return super().check_opaque(name)
        extent = self._stored[name][0].extent
        self.require_present(name, extent)
        stored = self.file(extent.file).read(extent.offset, extent.size)
        try:
            check_variants(stored, math.prod(spec.shape), extent.crc)
        except DataLossError as error:
            raise self.damage(name, extent.file, error.message) from error
        return True

    def entries(self) -> list[list[Entry]]:
        """Lists what each shard holds, for building another index over the same data."""
        for file in self.data_files:
            self.folder.require_inside(file)
        shards: list[list[Entry]] = [[] for _ in self.data_files]
        for name, (dtype, shape, _) in self.specs.items():
            for cut, _, extent in self._stored.get(name) or [_Stored(None, (), self.extents[name])]:
                number, offset, size, crc = extent
                block_crcs = self.block_crcs.get(extent, b"")
                shards[number].append(Entry(name, dtype, shape, cut, offset, size, crc or 0, block_crcs))
        return shards

    def shards_as_written(self) -> list[tuple[list[str], Any]]:
        ties = self.ties()
        shards = [[entry for entry in entries if entry.name not in ties] for entries in self.entries()]
        return [([entry.name for entry in entries], entries) for entries in shards]

    def record_for_copy(self, name: str, generation: int) -> bytes:
        if generation == self._generation:
            return self.read_record(limits.INDEX_BYTES)
        return encode_index(self.entries(), generation, self.extras, self.big_endian)
