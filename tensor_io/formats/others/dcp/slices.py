"""Reads what `HuggingFaceStorageWriter(save_distributed=True)` writes: each rank's slices, in safetensors files.

It has no index. A file's header says where its slices start, and a tensor ends where its last slice does.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Collection
from typing import NamedTuple

from filesystems import internal as fs
from filesystems.errors import DataLossError, NotFoundError, UnimplementedError
from filesystems.internal import Location, RandomAccessFile, described, parallel, reporting

from ....core import boxes
from ....core.boxes import Box, Shape
from ....core.dtypes import PACKED_F4, DType
from ...safetensors.header import Header, read_header, slice_starts
from ...shared import shard_names, zip_members
from ...shared.decoding import packed_piece
from ...shared.file_types import placeholder_in
from ...shared.reader import Extent, Piece, raw_spec
from ...shared.shard_names import RankFile
from ...shared.trees import Stored, TreeFormat, TreeReader, stored_opaque

_MOST_NAMED = 20


class _Slice(NamedTuple):
    dtype: DType
    box: Box
    extent: Extent


def in_values(sizes: Shape, dtype: DType) -> Shape:
    """Converts torch's sizes to counts of values, since torch counts pairs of FP4 values along the last axis."""
    return (*sizes[:-1], 2 * sizes[-1]) if dtype is PACKED_F4 and sizes else sizes


def piece_at(reader: TreeReader, dtype: DType, box: Box, extent: Extent) -> Piece:
    """Makes the piece for a slice that safetensors holds, which is unpacked if it is FP4."""
    if dtype is PACKED_F4:
        return packed_piece(reader, extent, boxes.shape_of(box), 4)._replace(box=box)
    return Piece(box, extent)


def _probed(given: Location, own: RankFile) -> list[str]:
    """Asks for each rank's files by name, up to the first rank after the given one that has none."""
    found: list[str] = []
    for rank in itertools.count(1):
        names = [RankFile(rank, part, own.parts).name for part in range(1, own.parts + 1)]
        present = parallel.mapped(shard_names.exists, list(map(given.sibling, names)), parallel.for_requests(given))
        found += itertools.compress(names, present)
        if rank > own.rank and not any(present):
            break
    return found


def _files_beside(given: Location) -> dict[RankFile, Location]:
    own = RankFile.named(given.name)
    assert own is not None
    try:
        names: Collection[str] = fs.list_if_present(given.parent, "shard-").files
    except PermissionError:
        names = ()
    if given.name not in names:  # a server may list nothing
        names = _probed(given, own)
    files = sorted(filter(None, map(RankFile.named, names)))
    if other := next((file for file in files if file.parts != own.parts), None):
        raise DataLossError(f"{given.name} and {other.name} are of two saves: move the older one's files away")
    return {file: given.sibling(file.name) for file in files}


def _header(reader: TreeReader, number: int) -> Header:
    with reporting("open", reader.data_files[number]):
        file = reader.file(number)
        try:
            header = read_header(file, number)
        except DataLossError as error:
            if bytes(file.read(0, len(zip_members.MAGIC))) == zip_members.MAGIC:
                cause = "it begins with values that are no tensors, which safetensors cannot hold: save only tensors"
                raise UnimplementedError(cause) from None
            raise DataLossError(placeholder_in(file) or error.message) from error
        if file.size > header.file_size:
            raise DataLossError(f"{file.size - header.file_size} bytes follow its last tensor")
        return header


def _slices_in(reader: TreeReader, number: int) -> dict[str, _Slice]:
    header, found = _header(reader, number), {}
    with reporting("open", reader.data_files[number]):
        starts = slice_starts(header)
        for name, (dtype, shape, _) in header.specs.items():
            if name not in starts:
                cause = f"it is named as one rank's, and does not say where its slice of tensor {name!r} belongs"
                raise UnimplementedError(f"{cause}: rename it if its tensors are whole")
            if len(starts[name]) != len(shape):
                raise DataLossError(f"the place of its slice of tensor {name!r} is malformed")
            box = tuple(range(at, at + size) for at, size in zip(in_values(starts[name], dtype), shape, strict=True))
            found[name] = _Slice(dtype, box, header.extents[name])
    return found


def _joined(reader: TreeReader, slices: list[_Slice]) -> Stored:
    dtype, rank = slices[0].dtype, len(slices[0].box)
    if any((each.dtype.name, len(each.box)) != (dtype.name, rank) for each in slices):
        return stored_opaque("lost", fault=DataLossError("its slices differ in their type or their number of axes"))
    # An empty slice counts too: it starts where the tensor ends, and so can show that a slice is missing.
    shape = tuple(max(each.box[axis].stop for each in slices) for axis in range(rank))
    if not dtype.has_values:
        return stored_opaque(dtype.name, shape)
    extents = {each.box: each.extent for each in slices if boxes.volume(each.box)}  # replicas count once
    stored = Stored(raw_spec(dtype, shape), [piece_at(reader, dtype, box, extent) for box, extent in extents.items()])
    if not boxes.tiles(extents, shape):
        stored.fault = DataLossError("its slices leave a gap, or overlap: a rank's file is missing or of another save")
    return stored


def _absent(files: Collection[RankFile]) -> list[str]:
    """The first few ranks and parts that the numbers call for, and that have no file, as patterns for their names."""
    ranks, parts, count = {file.rank for file in files}, {file.part for file in files}, min(files).parts
    of_ranks = (f"shard-{rank:05d}-model-*.safetensors" for rank in range(1, max(ranks)) if rank not in ranks)
    of_parts = (f"shard-*-model-{n:05d}-of-{count:05d}.safetensors" for n in range(1, count + 1) if n not in parts)
    return list(itertools.islice(itertools.chain(of_ranks, of_parts), _MOST_NAMED))


def open_slices(given: RandomAccessFile, format: TreeFormat) -> TreeReader:
    """Opens the whole directory, given any rank's file."""
    reader = TreeReader(given, format)
    reader.location = given.location.parent
    files = _files_beside(given.location)
    numbers = list(map(reader.number_of, files.values()))
    slices: dict[str, list[_Slice]] = {}
    for held in parallel.mapped(functools.partial(_slices_in, reader), numbers, parallel.for_requests(given.location)):
        for name, each in held.items():
            slices.setdefault(name, []).append(each)
    tensors = {name: _joined(reader, each) for name, each in slices.items()}
    absent = _absent(files)
    reader.adopt(tensors | {pattern: stored_opaque("unlisted") for pattern in absent})
    for pattern in absent:
        reader.add_unlisted_shard(pattern)
        advice = "restore it, or give `names=` the very names of the tensors that you want"
        cause = NotFoundError(f"it has no file {pattern}, and so may lack some tensors: {advice}")
        reader.unlisted[pattern] = reader.unreadable[pattern] = described(cause, "read", reader.location)
    if max(files).rank == 1:
        reader.notes.append("it has only the first rank's files: if several ranks saved it, these are only slices")
    return reader
