"""Gives stored tensors as Dask arrays, whose workers read the chunks themselves."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from typing import Any

import dask.array
import numpy as np

from filesystems.errors import AbortedError
from filesystems.internal import Location, described

from ..core import boxes
from ..core.boxes import Box
from ..core.dtypes import Array
from ..formats.shared.reader import Piece, Reader
from ..frameworks.base import as_numpy
from ..storage.resolve import open_reader, version_without_time
from . import assembly
from .side_files import SideFiles

_MOST_GRID_CELLS = 100_000
_CHUNK_BYTES = 16 << 20


def _version_of(reader: Reader) -> object:
    return reader.fingerprint, version_without_time(reader)


@functools.lru_cache(maxsize=4)
def _worker_reader(source: _Source) -> Reader:
    reader = open_reader(source.record)
    if _version_of(reader) != source.version:
        raise described(AbortedError("the checkpoint was replaced after it was opened"), "read", reader.location)
    SideFiles(reader).show_weights()
    return reader


@dataclasses.dataclass(frozen=True)
class _Source:
    """Names one version of a checkpoint. Equal ones share a reader on a worker."""

    url: str
    version: object
    record: Location = dataclasses.field(compare=False)


class _StoredArray:
    """What `dask.array.from_array` slices. Dask may read a whole chunk for any part of it."""

    def __init__(self, reader: Reader, name: str, verify: bool) -> None:
        self._source = _Source(reader.record.location.url, _version_of(reader), reader.record.location)
        self._name, self._verify = name, verify
        self.dtype, self.shape = reader.specs[name].dtype.numpy, reader.specs[name].shape
        self.ndim = len(self.shape)

    def __getitem__(self, index: Any) -> Array:
        reader = _worker_reader(self._source)
        selection, finish = boxes.select(index, self.shape)
        out = assembly.read_new(reader, self._name, selection, self._verify)
        result: Array = as_numpy(out, reader.specs[self._name].dtype)[finish]
        return result


def _verifiable_parts(reader: Reader, piece: Piece, itemsize: int) -> list[Box]:
    """The piece, cut into runs of rows if its blocks have CRCs of their own."""
    if piece.extent not in reader.block_crcs or not piece.is_plain:
        return [piece.box]
    return [
        tuple(outer[inner.start : inner.stop] for outer, inner in zip(piece.box, block, strict=True))
        for block in boxes.blocks(boxes.shape_of(piece.box), itemsize, _CHUNK_BYTES)
    ]


def _stored_grid(parts: list[Box], shape: boxes.Shape) -> Any:
    edges = [sorted({0, size, *(box[axis].start for box in parts)}) for axis, size in enumerate(shape)]
    grid = tuple(tuple(b - a for a, b in itertools.pairwise(axis)) or (0,) for axis in edges)
    return grid if np.prod([len(axis) for axis in grid], dtype=float) <= max(_MOST_GRID_CELLS, len(parts)) else "auto"


def lazy_array(reader: Reader, name: str, verify: bool) -> Any:
    """Makes a Dask array of a stored tensor, and reads none of its values.

    Its chunks are parts that can be verified alone. With nothing to verify, Dask cuts an unsliced tensor.
    """
    dtype, shape, _ = reader.specs[name]
    if not dtype.has_values or name in reader.unreadable:
        assembly.require_readable(reader, [(name, None)])
    is_one_run = dtype.is_raw and 0 not in shape and name in reader.extents
    may_cut_anywhere = is_one_run and not (verify and reader.has_checksum(name))
    parts = [part for piece in reader.pieces_of(name) for part in _verifiable_parts(reader, piece, dtype.itemsize)]
    chunks = "auto" if may_cut_anywhere else _stored_grid(parts, shape)
    meta = np.empty((0,) * len(shape), dtype.numpy)
    return dask.array.from_array(_StoredArray(reader, name, verify), chunks, name=False, fancy=False, meta=meta)
