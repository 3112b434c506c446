"""Supplies the decoders that several formats share."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from filesystems.errors import DataLossError

from ...core import boxes, packing
from ...core.boxes import Shape
from ...core.dtypes import Array
from .reader import RUN_BYTES, Decoder, Extent, Piece, Reader


def stored_runs(reader: Reader, extent: Extent, step: int, verify: bool) -> Iterator[Array]:
    """Yields an extent's bytes, `step` at a time. With `verify`, it compares any CRC after the last run."""
    crc, is_checked = 0, verify and extent.crc is not None
    for start in range(0, extent.size, step):
        run = np.empty(min(step, extent.size - start), np.uint8)
        if reader.file(extent.file).read_into(extent.offset + start, run) != len(run):
            raise DataLossError("the file is truncated")
        crc = reader.crc.update(run, crc) if is_checked else 0
        yield run
    if is_checked and crc != extent.crc:
        raise DataLossError("its checksum does not match")


def stored_whole(reader: Reader, extent: Extent) -> Array:
    """Reads all of an extent's bytes, and verifies them if it has a CRC."""
    runs = list(stored_runs(reader, extent, max(extent.size, 1), True))
    return runs[0] if runs else np.empty(0, np.uint8)


def packed_piece(reader: Reader, extent: Extent, shape: Shape, bits: int) -> Piece:
    """Makes a piece that unpacks values of `bits` bits each. The last byte may have room to spare."""

    def runs(verify: bool) -> Iterator[Array]:
        left = boxes.volume(boxes.whole(shape))
        for run in stored_runs(reader, extent, RUN_BYTES // 2, verify):
            values = packing.unpack(run, bits)[:left]
            yield values
            left -= len(values)

    return Piece(boxes.whole(shape), decoder=Decoder(extent.file, runs, extent.crc is not None))


def whole_piece(shape: Shape, file: int, values: Callable[[], Array], *, has_checksum: bool = False) -> Piece:
    """Makes a piece for a tensor that can only be decoded all at once, by calling `values`."""

    def runs(verify: bool) -> Iterator[Array]:
        yield values()

    return Piece(boxes.whole(shape), decoder=Decoder(file, runs, has_checksum))
