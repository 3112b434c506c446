"""Reads runs of raw bytes straight into their arrays: small ones merged, large ones split over threads."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import call, itemgetter
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from filesystems.internal import SILENT, Meter, RandomAccessFile, as_bytes, parallel

from ..core import boxes
from ..core.boxes import Box, Shape
from ..core.columns import columns
from ..core.dtypes import Array
from ..formats.reader import Extent, Piece, Reader

Task: TypeAlias = Callable[[], object]

_PART_BYTES = 8 << 20
_BYTES_PER_BUFFER = 1024  # a merged request has at most one buffer for this many of its bytes


class Job(NamedTuple):
    extent: Extent
    name: str
    out: Array  # contiguous


def read_exactly(reader: Reader, name: str, number: int, offset: int, buffers: Sequence[Any], size: int) -> None:
    if reader.file(number).read_scattered(offset, buffers, size) != size:
        raise reader.damage(name, number, "the file was truncated while it was being read")


def require_crc(reader: Reader, name: str, extent: Extent, found: int) -> None:
    if extent.crc is not None and found != extent.crc:
        raise reader.damage(name, extent.file, "its checksum does not match")


class _Reading:
    def __init__(self, reader: Reader, verify: bool, meter: Meter) -> None:
        self._reader = reader
        self._verify = verify
        self._meter = meter
        self._part_bytes = max(_PART_BYTES, reader.record.request_bytes)
        self._tasks: list[Task] = []
        self._part_crcs: list[tuple[Job, list[int]]] = []

    def add_large(self, job: Job) -> None:
        view = as_bytes(job.out)
        starts = range(0, len(view), self._part_bytes)
        self._part_crcs.append((job, crcs := [0] * len(starts)))
        self._tasks += [functools.partial(self._read_part, job, view, start, crcs) for start in starts]

    def _read_part(self, job: Job, view: memoryview, start: int, crcs: list[int]) -> None:
        (number, offset, _, _), name, _ = job
        step, crc = self._reader.record.request_bytes, 0
        for at in range(start, min(start + self._part_bytes, len(view)), step):
            piece = view[at : at + step]
            read_exactly(self._reader, name, number, offset + at, [piece], len(piece))
            if self._verify:  # while the piece is still in the processor's cache
                crc = self._reader.crc.update(piece, crc)
            self._meter.add(len(piece))
        crcs[start // self._part_bytes] = crc

    def add_small(self, extents: Sequence[Extent], names: Sequence[str], outs: Sequence[Array], has_gaps: bool) -> None:
        self._tasks.append(functools.partial(self._read_merged, extents, names, outs, has_gaps))

    def _read_merged(
        self, extents: Sequence[Extent], names: Sequence[str], outs: Sequence[Array], has_gaps: bool
    ) -> None:
        first, last = extents[0], extents[-1]
        size = last.offset + last.size - first.offset
        buffers: Sequence[Any] = outs
        if has_gaps:
            gaps = [bytearray(later.offset - each.offset - each.size) for each, later in itertools.pairwise(extents)]
            buffers = [outs[0], *itertools.chain.from_iterable(zip(gaps, outs[1:], strict=True))]
        read_exactly(self._reader, names[0], first.file, first.offset, buffers, size)
        if self._verify and (stored := columns(extents, 3)[0]).count(None) < len(stored):
            found = list(map(self._reader.crc.update, outs))
            if found != stored:
                for extent, name, crc in zip(extents, names, found, strict=True):
                    require_crc(self._reader, name, extent, crc)
        self._meter.add(size)

    def run(self, threads: int) -> list[tuple[Job, int]]:
        """Returns the CRC of each large job."""
        parallel.for_each(call, self._tasks, threads)
        joined = []
        for job, crcs in self._part_crcs:
            crc = 0
            for start, part in zip(range(0, job.extent.size, self._part_bytes), crcs, strict=True):
                crc = self._reader.crc.join(crc, part, min(self._part_bytes, job.extent.size - start))
            joined.append((job, crc))
        self._tasks.clear()  # they refer to this object, and so would keep the arrays alive until a collection
        return joined


def _requests(places: Array, store: RandomAccessFile) -> Iterator[tuple[slice, bool]]:
    """Runs of sorted extents that one request can read, and whether each has gaps."""
    files, starts, sizes = places
    ends = starts + sizes
    gaps = starts[1:] - ends[:-1]
    breaks = np.flatnonzero((files[1:] != files[:-1]) | (gaps < 0) | (gaps > store.skip_bytes)) + 1
    most_buffers = store.request_bytes // _BYTES_PER_BUFFER
    for at, stop in itertools.pairwise([0, *breaks.tolist(), len(files)]):
        while at < stop:
            fitting = int(ends[at:stop].searchsorted(starts[at] + store.request_bytes, "right"))
            count = max(1, min(fitting, most_buffers))
            if has_gaps := bool(gaps[at : at + count - 1].any()):
                count = min(count, most_buffers // 2)
            yield slice(at, at := at + count), has_gaps


def read_extents(
    reader: Reader, extents: Sequence[Extent], names: Sequence[str], outs: Sequence[Array], verify: bool, meter: Meter
) -> None:
    """Each into a contiguous array."""
    store, reading = reader.record, _Reading(reader, verify, meter)
    places = np.array([np.fromiter(map(itemgetter(field), extents), np.int64, len(extents)) for field in range(3)])
    order = np.lexsort(places[::-1])
    if not np.array_equal(order := order[places[2, order] > 0], np.arange(len(extents))):
        places, rows = places[:, order], order.tolist()
        extents, names, outs = [extents[row] for row in rows], [names[row] for row in rows], [outs[row] for row in rows]
    for run, has_gaps in _requests(places, store):
        if extents[first := run.start].size > store.request_bytes:
            reading.add_large(Job(extents[first], names[first], outs[first]))
        else:
            reading.add_small(extents[run], names[run], outs[run], has_gaps)
    # On a local disk, tiny tensors are all Python, where a second thread only fights for the interpreter.
    are_tiny = places[2].sum() <= len(extents) << 14
    threads = 1 if are_tiny and not store.location.is_remote else store.concurrency
    for (extent, name, _), crc in reading.run(threads):
        if verify:
            require_crc(reader, name, extent, crc)


def stored_shape(piece: Piece) -> Shape:
    return boxes.shape_of(piece.box if piece.order is None else tuple(piece.box[axis] for axis in piece.order))


class ExtentCursor:
    def __init__(self, reader: Reader, name: str, extent: Extent, verify: bool) -> None:
        self._reader, self._name, self._extent = reader, name, extent
        self._verify = verify and extent.crc is not None
        self._done = self._crc = 0

    def fill(self, out: Array) -> None:
        number, offset, size, _ = self._extent
        reading = _Reading(self._reader, self._verify, SILENT)
        reading.add_large(Job(Extent(number, offset + self._done, out.nbytes), self._name, out))
        [(_, crc)] = reading.run(self._reader.record.concurrency)
        self._crc = self._reader.crc.join(self._crc, crc, out.nbytes)
        self._done += out.nbytes
        if self._verify and self._done == size:
            require_crc(self._reader, self._name, self._extent, self._crc)


class Span(NamedTuple):
    """A run of a file in which the elements of `out` lie, `strides` apart."""

    extent: Extent
    name: str
    out: Array
    stored_as: np.dtype[Any]
    strides: list[int]


def read_spans(reader: Reader, spans: Sequence[Span]) -> None:
    """In one request, for spans of one file in their order there."""
    (number, start, size, _), name, out, stored_as, strides = spans[0]
    lies_alike = all(n == 1 or a == b for n, a, b in zip(out.shape, out.strides, strides, strict=True))
    if len(spans) == 1 and lies_alike and out.flags.c_contiguous and out.dtype == stored_as:
        return read_exactly(reader, name, number, start, [out], size)
    scratch = np.empty(max(span.extent.offset + span.extent.size for span in spans) - start, np.uint8)
    read_exactly(reader, name, number, start, [scratch], len(scratch))
    for extent, _, out, stored_as, strides in spans:
        out[...] = np.ndarray(out.shape, stored_as, scratch, extent.offset - start, strides)


def interleaved(spans: Iterable[Span], most_bytes: int) -> Iterator[list[Span]]:
    """Groups the spans that overlap, as the columns of one matrix do, so that their bytes are not fetched for each."""
    group: list[Span] = []
    end = 0
    for span in sorted(spans, key=lambda span: span.extent[:2]):
        number, offset, size, _ = span.extent
        if group and (number != group[0].extent.file or offset >= min(end, group[0].extent.offset + most_bytes)):
            yield group
            group, end = [], 0
        group.append(span)
        end = max(end, offset + size)
    if group:
        yield group


def spans_of(name: str, piece: Piece, selection: Box, out: Array, most_bytes: int, widest_gap: int) -> Iterator[Span]:
    """Spans of up to `most_bytes` that hold a selection's bytes, and the narrow gaps between them."""
    assert piece.extent is not None
    number, offset = piece.extent[:2]
    itemsize, shape = out.itemsize, stored_shape(piece)
    stored_as = out.dtype.newbyteorder("=") if piece.stored_as is None else piece.stored_as
    strides = piece.strides or [itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    offset += sum(stride * axis.start for stride, axis in zip(strides, selection, strict=True))
    steps = [stride * axis.step if len(axis) > 1 else 0 for stride, axis in zip(strides, selection, strict=True)]
    out = out.transpose(sorted(range(len(steps)), key=lambda axis: -steps[axis]))
    steps.sort(reverse=True)

    def span(box: Box) -> int:
        return itemsize + sum(
            (len(axis) - 1) * step for axis, step in zip(box, steps[len(shape) - len(box) :], strict=True)
        )

    def located(part: Box) -> Span:
        first = offset + sum(axis.start * step for axis, step in zip(part, steps, strict=True))
        return Span(Extent(number, first, span(part)), name, out[boxes.as_index(part)], stored_as, steps)

    # From the last axis outwards, take whole axes into one request while the gaps stay small and the span bounded.
    everything = boxes.whole(out.shape)
    most_bytes = max(most_bytes, itemsize)
    axis = len(shape)
    while axis and steps[axis - 1] - span(everything[axis:]) <= widest_gap:
        axis -= 1
        if span(everything[axis:]) > most_bytes:
            count = max(1, (most_bytes - span(everything[axis + 1 :])) // steps[axis] + 1)
            break
    else:
        count = len(everything[axis]) if axis < len(shape) else 1
    for outer in itertools.product(*everything[:axis]):
        head = tuple(range(index, index + 1) for index in outer)
        if axis == len(shape):
            yield located(head)
            continue
        for start in range(0, len(everything[axis]), count):
            yield located((*head, everything[axis][start : start + count], *everything[axis + 1 :]))
