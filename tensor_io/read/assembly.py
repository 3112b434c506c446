"""Builds tensors, or parts of them, from the pieces that any format stores.

`require_readable` checks what it can before memory is allocated. `fill` then chooses how each piece is read.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from operator import call, itemgetter
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from filesystems.errors import DataLossError, UnimplementedError
from filesystems.internal import SILENT, Meter, as_bytes, described, parallel

from ..core import boxes, dtypes
from ..core.boxes import Box
from ..core.columns import columns
from ..core.dtypes import Array, DType
from ..formats.shared.blocks import BLOCK_BYTES
from ..formats.shared.reader import Extent, Piece, Reader
from .ranges import ExtentCursor, Task, read_to_host, require_crc
from .spans import Span, interleaved_reads, read_spans, require_enclosure, spans_of, stored_shape, verified_reads

_MOST_PIECE_THREADS = 8
_LARGEST_KEPT = 32 << 20  # of a decoded piece


class Request(NamedTuple):
    """A tensor or a part of one, and the array of that shape that is to get it."""

    name: str
    selection: Box | None  # None: all of it
    out: Array


class _DecodingCursor:
    """As `ExtentCursor`, for a piece that has a decoder."""

    def __init__(self, reader: Reader, name: str, piece: Piece, verify: bool) -> None:
        assert piece.decoder is not None
        self._reader, self._name, self._file = reader, name, piece.decoder.file
        self._runs = iter(piece.decoder.runs(verify))
        self._rest: Array = np.empty(0)
        self._left = boxes.volume(piece.box)

    @staticmethod
    def _flat(array: Array) -> Array:
        return array.reshape(-1) if array.dtype.hasobject else np.frombuffer(as_bytes(array), np.uint8)

    def fill(self, out: Array) -> None:
        """Reads the next elements into a contiguous array. Reading the last of them checks the checksum."""
        room = self._flat(out)
        try:
            while len(room):
                if not len(self._rest):
                    if (run := next(self._runs, None)) is None:
                        raise DataLossError("it has fewer values than its shape")
                    self._rest = self._flat(np.ascontiguousarray(run))
                count = min(len(room), len(self._rest))
                room[:count] = self._rest[:count]
                room, self._rest = room[count:], self._rest[count:]
            self._left -= out.size
            if not self._left and (len(self._rest) or any(run.size for run in self._runs)):
                raise DataLossError("it has more values than its shape")
        except DataLossError as error:
            raise self._reader.damage(self._name, self._file, error.message) from error


Cursor: TypeAlias = ExtentCursor | _DecodingCursor


def block_bytes(reader: Reader) -> int:
    """How much to hold at a time of a tensor that is gone through in bounded memory."""
    return max(4 << 20, reader.record.request_bytes)


def overlapping(reader: Reader, name: str, selection: Box | None) -> list[tuple[Piece, boxes.Overlap]]:
    """The pieces that hold some of a selection, each with the part that it holds."""
    selection = boxes.whole(reader.specs[name].shape) if selection is None else selection
    return [(piece, shared) for piece in reader.pieces_of(name) if (shared := boxes.overlap(selection, piece.box))]


def is_covered(reader: Reader, name: str, selection: Box | None) -> bool:
    """Whether each selected element is stored exactly once."""
    shape = reader.specs[name].shape if selection is None else boxes.shape_of(selection)
    in_result = (shared.in_result for _, shared in overlapping(reader, name, selection))
    return name in reader.extents or boxes.tiles(in_result, shape)


def require_readable(reader: Reader, wanted: Iterable[tuple[str, Box | None]]) -> None:
    """Refuses tensors that have no array form, whose slices leave a gap, or whose files are missing or too short.

    That is all that can be checked before memory is allocated or a target is changed.
    """
    specs, extents = reader.specs, reader.extents
    checks: list[tuple[str, Piece]] = []
    farthest: dict[int, str] = {}  # only the tensor that lies farthest into a file needs checking
    for name, selection in wanted:
        if not (dtype := specs[name].dtype).has_values or name in reader.unreadable:
            cause = UnimplementedError(f"tensor {name!r} is of type {dtype}, which has no array form")
            raise reader.unreadable.get(name) or described(cause, "read", reader.location)
        if extent := extents.get(name):
            if extent.size and (extent.file not in farthest or extent.offset > extents[farthest[extent.file]].offset):
                farthest[extent.file] = name
        elif is_covered(reader, name, selection):
            checks += [(name, piece) for piece, _ in overlapping(reader, name, selection)]
        else:
            gap = DataLossError(f"the slices of tensor {name!r} leave a gap, or overlap")
            raise described(gap, "read", reader.location)
    checks = [(name, reader.pieces_of(name)[0]) for _, name in sorted(farthest.items())] + checks
    reader.will_read(piece.extent.file for _, piece in checks if piece.extent)
    threads = parallel.for_requests(reader.location)
    parallel.for_each(lambda check: reader.require_backed(check[0], check[1].found), checks, threads)


def require_whole(reader: Reader, names: Sequence[str], types: Sequence[DType]) -> None:
    """Does `require_readable` for whole tensors, with less work for each of many in one file."""
    extents: list[Any] = list(map(reader.extents.get, names))
    have_values = all(dtype.has_values for dtype in set(types))
    if len(reader.data_files) == 1 and have_values and not reader.unreadable and all(extents):
        last = max(filter(itemgetter(2), extents), default=None)
        names = [names[extents.index(last)]] if last else []
    require_readable(reader, zip(names, itertools.repeat(None)))


def require_enclosures(reader: Reader, name: str) -> None:
    """Checks the longer runs that have a tensor's checksums, however little of them is wanted."""
    for piece in reader.pieces.get(name, ()):
        if run := piece.found.within:
            require_enclosure(reader, name, run)


def read_new(reader: Reader, name: str, selection: Box | None, verify: bool) -> Array:
    """Reads a tensor, or a part of one, into a new array of its storage type."""
    require_readable(reader, [(name, selection)])
    dtype, shape, _ = reader.specs[name]
    out = np.empty(shape if selection is None else boxes.shape_of(selection), dtype.storage)
    fill(reader, [Request(name, selection, out)], verify)
    return out


def cursor_for(reader: Reader, name: str, piece: Piece, verify: bool) -> Cursor:
    """Something that reads a piece from front to back."""
    if piece.decoder is not None:
        return _DecodingCursor(reader, name, piece, verify)
    assert piece.extent is not None
    return ExtentCursor(reader, name, piece.extent, verify)


def next_block(reader: Reader, name: str, piece: Piece, cursor: Cursor, box: Box) -> Array:
    """The cursor's next elements, as a new array of the shape of `box`."""
    storage = reader.specs[name].dtype.storage
    block = np.empty(boxes.shape_of(box), storage if piece.stored_as is None else piece.stored_as)
    cursor.fill(block)
    return block.astype(storage, copy=False)  # field by field, since a structured dtype may mix byte orders


def piece_blocks(reader: Reader, name: str, piece: Piece, verify: bool) -> Iterator[tuple[Box, Array]]:
    """A whole piece in its stored order, in bounded memory."""
    cursor = cursor_for(reader, name, piece, verify)
    for box in boxes.blocks(stored_shape(piece), reader.specs[name].dtype.itemsize, block_bytes(reader)):
        yield box, next_block(reader, name, piece, cursor, box)


def _select_from_stream(
    reader: Reader, name: str, piece: Piece, selection: Box, out: Array, verify: bool, meter: Meter
) -> None:
    """Reads all of a piece, as decoding or checking it takes, and keeps the selection."""
    for box, block in piece_blocks(reader, name, piece, verify):
        if shared := boxes.overlap(selection, box):
            out[boxes.as_index(shared.in_result)] = kept = block[boxes.as_index(shared.in_box)]
            meter.add(kept.nbytes)


def _select_from_cached(
    reader: Reader, name: str, piece: Piece, selection: Box, out: Array, verify: bool, meter: Meter
) -> None:
    """Decodes a small piece, keeps it, and copies out the selection. The next part of it then costs no reading."""
    key, last = (name, piece.box, verify), reader.last_decoded
    if last is None or last[0] != key:
        cursor = cursor_for(reader, name, piece, verify)
        last = reader.last_decoded = key, next_block(reader, name, piece, cursor, boxes.whole(stored_shape(piece)))
    out[...] = last[1][boxes.as_index(selection)]
    meter.add(out.nbytes)


def fill(reader: Reader, requests: Iterable[Request], verify: bool, meter: Meter = SILENT) -> None:
    """Reads each request into its array. Call `require_readable` first.

    With `verify`, all that has a checksum is verified, however small a part of it is wanted.

    | what is wanted of a piece | is read by |
    |---|---|
    | a part of the raw bytes that one checksum covers, verified | `verified_reads` |
    | all of it, into an array that is laid out as it is stored | `read_to_host`, with no copy |
    | a view with strides | `interleaved_reads` |
    | any other part of raw bytes | `read_spans` |
    | a part of a small piece that must be decoded | `_select_from_cached` |
    | anything else | `_select_from_stream` |
    """
    store = reader.record
    parts_by_run: dict[Extent, list[Span]] = {}
    whole: list[tuple[Extent, str, Array]] = []
    tasks: list[Iterable[Task]] = []
    views: list[Span] = []
    for name, selection, out in requests:
        extent = reader.extents.get(name)
        if selection is None and extent is not None and out.flags.c_contiguous and dtypes.is_native(out.dtype):
            whole.append((extent, name, out))
            continue
        dtype = reader.specs[name].dtype
        out = out.view(dtype.storage) if dtype.is_raw and dtypes.is_native(out.dtype) else out
        for piece, (in_result, wanted) in overlapping(reader, name, selection):
            piece, target = piece.found, out[boxes.as_index(in_result)]
            if piece.order:
                target, wanted = target.transpose(piece.order), tuple(wanted[axis] for axis in piece.order)
            is_all = boxes.volume(wanted) == boxes.volume(piece.box)
            as_stored = dtypes.is_native(target.dtype) and piece.stored_as is None
            run = piece.checksummed_run if verify else None
            if run and piece.decoder:  # which reads the file by itself
                require_enclosure(reader, name, run)
            if run and piece.extent and (piece.within or not is_all):
                # A gap within a block is fetched in any case.
                parts_by_run.setdefault(run, []).extend(spans_of(name, piece, wanted, target, BLOCK_BYTES, BLOCK_BYTES))
            elif piece.extent and is_all and as_stored and target.flags.c_contiguous and not piece.strides:
                whole.append((piece.extent, name, target))
            elif piece.strides:
                views += spans_of(name, piece, wanted, target, store.request_bytes, store.skip_bytes)
                meter.add(target.nbytes)
            elif piece.extent and not is_all:
                spans = spans_of(name, piece, wanted, target, store.request_bytes, store.skip_bytes)
                tasks.append(functools.partial(read_spans, reader, [span]) for span in spans)
                meter.add(target.nbytes)
            elif not is_all and boxes.volume(piece.box) * dtype.itemsize <= _LARGEST_KEPT:
                tasks.append(
                    [functools.partial(_select_from_cached, reader, name, piece, wanted, target, verify, meter)]
                )
            else:
                tasks.append(
                    [functools.partial(_select_from_stream, reader, name, piece, wanted, target, verify, meter)]
                )
    if whole:
        extents, names, outs = columns(whole, 0, 1, 2)
        read_to_host(reader, extents, names, outs, verify, meter)
    if views:
        tasks.append(interleaved_reads(reader, views))
    if parts_by_run:
        tasks.append(verified_reads(reader, parts_by_run, meter))
    if tasks:
        threads = min(store.concurrency, _MOST_PIECE_THREADS)
        parallel.for_each(call, itertools.chain.from_iterable(tasks), threads)


def fill_new(reader: Reader, names: Sequence[str], arrays: Sequence[Array], verify: bool, meter: Meter) -> None:
    """`fill` for whole tensors and arrays that are contiguous and native-endian, with less work for each."""
    extents: list[Any] = list(map(reader.extents.get, names))
    if not all(extents):
        fill(reader, map(Request, names, itertools.repeat(None), arrays), verify, meter)
    else:
        read_to_host(reader, extents, names, arrays, verify, meter)


def mapped(reader: Reader, name: str, verify: bool, maps: dict[int, memoryview | None], writable: bool) -> Array | None:
    """A view of the file itself; None for a tensor or a store that cannot give one. `maps` keeps one for each file."""
    dtype, shape, nbytes = reader.specs[name]
    pieces = reader.pieces_of(name)
    if len(pieces) != 1 or not nbytes:
        return None
    piece = pieces[0].found
    if (extent := piece.extent) is None or piece.stored_as is not None or piece.order or piece.strides:
        return None
    if extent.file not in maps:
        maps[extent.file] = reader.file(extent.file).map(copy_on_write=writable)
    if (file := maps[extent.file]) is None:
        return None
    data = file[extent.offset : extent.offset + nbytes]
    if verify and extent.crc is not None:
        require_crc(reader, name, extent, reader.crc.update(data))
    if verify and piece.within:
        require_enclosure(reader, name, piece.within)
    return np.frombuffer(data, dtype.storage).reshape(shape)
