"""Goes through whole tensors in bounded memory, verifying them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from filesystems.errors import DataLossError, NotFoundError, UnimplementedError
from filesystems.internal import SILENT, Meter, Spool, as_bytes, reporting

from ..core import boxes
from ..core.boxes import Box
from ..core.dtypes import Array
from ..formats.shared.reader import Piece, Reader
from .assembly import (
    Cursor,
    Request,
    block_bytes,
    cursor_for,
    fill,
    next_block,
    overlapping,
    piece_blocks,
    read_new,
    require_enclosures,
    require_readable,
)

_REORDERED_BYTES = 32 << 20


def _reordered(reader: Reader, name: str) -> Iterator[Array]:
    """`stream` for a tensor that is not stored in C order."""
    dtype, shape, _ = reader.specs[name]
    blocks = list(boxes.blocks(shape, dtype.itemsize, _REORDERED_BYTES))
    pieces = [piece.found for piece in reader.pieces_of(name)]
    is_dear_to_pick = reader.location.is_remote or any(piece.decoder for piece in pieces)
    if len(blocks) > 1 and is_dear_to_pick and dtype.is_raw and not any(piece.strides for piece in pieces):
        yield from _through_spool(reader, name, pieces, blocks)
        return
    if len(blocks) > 1:
        check(reader, name)
    for box in blocks:
        yield read_new(reader, name, box, verify=len(blocks) == 1)


def _through_spool(reader: Reader, name: str, pieces: list[Piece], blocks: list[Box]) -> Iterator[Array]:
    """Reads the pieces once, and keeps what each of `blocks` needs of them in a temporary file."""
    storage, spool = reader.specs[name].dtype.storage, Spool()
    tiles: list[list[tuple[Box, range]]] = [[] for _ in blocks]
    try:
        for piece in pieces:
            axes = np.argsort(piece.order or range(len(piece.box))).tolist()
            for stored, values in piece_blocks(reader, name, piece, True):
                box = tuple(
                    held[stored[axis].start : stored[axis].stop] for held, axis in zip(piece.box, axes, strict=True)
                )
                for wanted, found in zip(blocks, tiles, strict=True):
                    if shared := boxes.overlap(wanted, box):
                        tile = np.ascontiguousarray(values.transpose(axes)[boxes.as_index(shared.in_box)])
                        with reporting("reorder a tensor in", "the temporary directory ($TMPDIR)"):
                            found.append((shared.in_result, spool.add(as_bytes(tile))))
        for wanted, found in zip(blocks, tiles, strict=True):
            out = np.empty(boxes.shape_of(wanted), storage)
            for box, span in found:
                tile = np.frombuffer(spool.read(span.start, span.stop), storage)
                out[boxes.as_index(box)] = tile.reshape(boxes.shape_of(box))
            yield out
    finally:
        spool.clear()


def stream(reader: Reader, name: str) -> Iterator[Array]:
    """A tensor's elements in C order, in bounded memory. Damage raises by the time the last is given."""
    require_readable(reader, [(name, None)])
    dtype, shape, _ = reader.specs[name]
    blocks = boxes.blocks(shape, dtype.itemsize, block_bytes(reader))
    require_enclosures(reader, name)
    if any(piece.found.order or piece.found.strides for piece in reader.pieces_of(name)):
        yield from _reordered(reader, name)
        return
    if any(piece.found.within and piece.found.extent for piece in reader.pieces_of(name)):
        yield from (read_new(reader, name, box, verify=True) for box in blocks)  # a cursor has no CRC to go by
        return
    # Blocks in C order meet each piece in that piece's own C order, so each is read once, from front to back.
    cursors: dict[Box, Cursor] = {}
    for box in blocks:
        parts = []
        for piece, (in_block, in_piece) in overlapping(reader, name, box):
            piece = piece.found
            cursor = cursors.pop(piece.box, None) or cursor_for(reader, name, piece, True)
            parts.append((in_block, next_block(reader, name, piece, cursor, in_piece)))
            if any(axis.stop < len(held) for axis, held in zip(in_piece, piece.box, strict=True)):
                cursors[piece.box] = cursor
        if len(parts) == 1:
            yield parts[0][1]
            continue
        out = np.empty(boxes.shape_of(box), dtype.storage)
        for in_block, values in parts:
            out[boxes.as_index(in_block)] = values
        yield out


def check(reader: Reader, name: str, meter: Meter = SILENT) -> None:
    """Verifies a whole tensor in its stored order, and keeps none of it."""
    require_readable(reader, [(name, None)])
    require_enclosures(reader, name)
    for piece in (each.found for each in reader.pieces_of(name)):
        if piece.extent and (piece.within or piece.strides):  # it has no checksum of its own
            meter.add(boxes.volume(piece.box) * reader.specs[name].dtype.itemsize)
            continue
        for _, block in piece_blocks(reader, name, piece, True):
            meter.add(block.nbytes)


class Streams:
    """`stream` for many tensors, about in the given order. Small ones are fetched together, in few requests."""

    def __init__(self, reader: Reader, names: Iterable[str]) -> None:
        self._reader = reader
        self._batch_of: dict[str, list[str]] = {}
        self._loaded: dict[str, Array] = {}
        limit = block_bytes(reader)
        batches: dict[int, tuple[list[str], int]] = {}  # a writer may take the tensors of one width first
        for name in names:
            dtype, _, nbytes = reader.specs[name]
            if nbytes <= limit // 4 and dtype.has_values and name not in reader.unreadable:
                batch, size = batches.get(dtype.itemsize, ([], 0))
                batch, size = ([], 0) if size > limit else (batch, size)
                batch.append(name)
                batches[dtype.itemsize] = (batch, size + nbytes + 256)
                self._batch_of[name] = batch

    def prefetched(self, name: str) -> Array | None:
        """The whole tensor, verified; None if it is large, or if it or a neighbour cannot be read."""
        if name not in self._loaded and (batch := self._batch_of.get(name)):
            specs = self._reader.specs
            try:
                require_readable(self._reader, [(each, None) for each in batch])
                for each in batch:
                    require_enclosures(self._reader, each)
                loaded = {each: np.empty(specs[each].shape, specs[each].dtype.storage) for each in batch}
                fill(self._reader, [Request(each, None, out) for each, out in loaded.items()], verify=True)
            except (DataLossError, NotFoundError, UnimplementedError):
                batch.clear()  # one at a time, each gets the error that is its own
                return None
            width = specs[name].dtype.itemsize
            self._loaded = {each: out for each, out in self._loaded.items() if out.itemsize != width} | loaded
        return self._loaded.pop(name, None)

    def chunks(self, name: str) -> Iterator[Array]:
        """A tensor's elements in C order, as `stream` gives them."""
        whole = self.prefetched(name)
        return stream(self._reader, name) if whole is None else iter([whole])
