"""Reads a part of a stored piece, or a view whose elements do not lie side by side.

`spans_of` says which bytes hold the wanted elements. `read_spans` fetches just those. `verified_reads` widens them to
stretches, which begin and end at points where the CRC is known (see `Marks`), and so can be verified.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from filesystems.internal import Meter, as_bytes

from ..core import boxes
from ..core.boxes import Box, Shape
from ..core.dtypes import Array
from ..formats.shared.reader import Extent, Piece, Reader
from .ranges import Task, merge, read_exactly

# A longer stretch is split, so that threads can share it. Two neighbours may both fetch the block in which they meet,
# which this length keeps to a small share.
_LONGEST_STRETCH = 16 << 20
_LEAST_STEP = 4 << 20  # of a window
_MOST_REQUESTS_AT_ONCE = 4  # of one stretch


class Span(NamedTuple):
    """A run of a file in which the elements of `out` lie, `strides` apart."""

    extent: Extent
    name: str
    out: Array
    stored_as: np.dtype[Any]
    strides: list[int]

    def take_from(self, data: Array, start: int = 0) -> None:
        """Fills `out` from bytes in which the span begins at `start`."""
        self.out[...] = np.ndarray(self.out.shape, self.stored_as, data, start, self.strides)


def stored_shape(piece: Piece) -> Shape:
    """A piece's shape with its axes in their stored order."""
    return boxes.shape_of(piece.box if piece.order is None else tuple(piece.box[axis] for axis in piece.order))


def spans_of(name: str, piece: Piece, selection: Box, out: Array, most_bytes: int, widest_gap: int) -> Iterator[Span]:
    """Cuts a selection within a piece into spans of up to `most_bytes`, each with its part of `out`.

    A span takes in the gaps of up to `widest_gap` between the selected elements. So a few columns of a narrow matrix
    are one span, and those of a wide matrix are a span for each row.
    """
    assert piece.extent is not None
    number, offset = piece.extent[:2]
    itemsize, shape = out.itemsize, stored_shape(piece)
    stored_as = out.dtype.newbyteorder("=") if piece.stored_as is None else piece.stored_as
    strides = piece.strides or [itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    offset += sum(stride * axis.start for stride, axis in zip(strides, selection, strict=True))
    steps = [stride * axis.step if len(axis) > 1 else 0 for stride, axis in zip(strides, selection, strict=True)]
    # From here on, the axes are in their order in the file, the slowest first.
    out = out.transpose(sorted(range(len(steps)), key=lambda axis: -steps[axis]))
    steps.sort(reverse=True)

    def span(box: Box) -> int:
        """The bytes from the first element to the last, for a box of the last axes."""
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


def read_spans(reader: Reader, spans: Sequence[Span]) -> None:
    """Reads spans of one file, which are in their order there, in one request."""
    (number, start, size, _), name, out, stored_as, strides = spans[0]
    lies_alike = all(n == 1 or a == b for n, a, b in zip(out.shape, out.strides, strides, strict=True))
    if len(spans) == 1 and lies_alike and out.flags.c_contiguous and out.dtype == stored_as:
        return read_exactly(reader, name, number, start, [out], size)
    scratch = np.empty(max(span.extent.offset + span.extent.size for span in spans) - start, np.uint8)
    read_exactly(reader, name, number, start, [scratch], len(scratch))
    for span in spans:
        span.take_from(scratch, span.extent.offset - start)


def interleaved_reads(reader: Reader, spans: Sequence[Span]) -> Iterator[Task]:
    """Tasks that fill the spans' arrays. Spans that overlap, as the columns of one matrix do, share a request."""
    # Each may be as long as a request, so two that are shifted against each other need more room.
    most_bytes = 2 * reader.record.request_bytes
    for request in merge([span.extent for span in spans], most_bytes, widest_gap=-1, may_overlap=True):
        yield functools.partial(read_spans, reader, [spans[row] for row in request.rows])


class _Window:
    """Moves through a stretch from front to back, in bounded memory, and checksums every byte that it passes."""

    def __init__(self, reader: Reader, name: str, run: Extent, stretch: range, stretch_count: int) -> None:
        """`stretch` counts from the run's start. It shares the store with `stretch_count` stretches in all."""
        self._reader, self._name, self._run, self._stretch = reader, name, run, stretch
        self._marks = reader.marks_of(run)
        requests_at_once = max(1, min(reader.record.concurrency // stretch_count, _MOST_REQUESTS_AT_ONCE))
        step = max(_LEAST_STEP, requests_at_once * reader.record.request_bytes)
        self._step = step - step % self._marks.spacing
        self._data: Array = np.empty(0, np.uint8)
        self._end = stretch.start  # of `_data`, within the run
        self._crcs = [self._marks.crc_at(self._end)]

    def _advance(self, keep_from: int) -> None:
        kept = self._data[len(self._data) - max(0, self._end - keep_from) :].copy()
        size = min(self._step, self._stretch.stop - self._end)
        if len(self._data) != len(kept) + size:
            self._data = kept  # so that two windows are never held at once
            self._data = np.empty(len(kept) + size, np.uint8)
        self._data[: len(kept)] = kept
        reader, new = self._reader, as_bytes(self._data[len(kept) :])
        if reader.file(self._run.file).read_in_parts(self._run.offset + self._end, new) != size:
            raise reader.damage(self._name, self._run.file, "the file was truncated while it was being read")
        for start in range(0, size, self._marks.spacing):
            self._crcs.append(reader.crc.update(new[start : start + self._marks.spacing], self._crcs[-1]))
        self._end += size

    def bytes_of(self, extent: Extent) -> Array:
        """An extent's bytes, valid until the next call, whose extent must not begin earlier."""
        start = extent.offset - self._run.offset
        while self._end < start + extent.size:
            self._advance(keep_from=start)
        return self._data[len(self._data) - (self._end - start) :][: extent.size]

    def finish(self) -> bool:
        """Reads what is left, and tells whether all was sound. If so, the run gains marks."""
        while self._end < self._stretch.stop:
            self._advance(keep_from=self._end)
        is_sound = self._crcs[-1] == self._marks.crc_at(self._end)
        if is_sound:
            self._marks.add(self._stretch.start, self._crcs[1:])
        return is_sound


def verified_reads(reader: Reader, spans_by_run: Mapping[Extent, Sequence[Span]], meter: Meter) -> list[Task]:
    """Tasks that fill the spans' arrays, and raise DATA_LOSS afterwards if those are not to be trusted.

    The spans are listed under the run whose CRC covers them. Those that need the same bytes share a stretch.
    """
    runs = list(spans_by_run)
    spans: list[Span] = []
    needed: list[Extent] = []  # for each span. Each run counts as a file, since a stretch lies within one
    for number, run in enumerate(runs):
        marks = reader.marks_of(run)
        for span in sorted(spans_by_run[run], key=lambda span: span.extent.offset):
            start = span.extent.offset - run.offset
            around = marks.around(start, start + span.extent.size)
            spans.append(span)
            needed.append(Extent(number, around.start, len(around)))
    stretches = list(merge(needed, _LONGEST_STRETCH, widest_gap=0, may_overlap=True))

    def read(number: int, start: int, size: int, rows: list[int]) -> None:
        run, name = runs[number], spans[rows[0]].name
        window = _Window(reader, name, run, range(start, start + size), len(stretches))
        for span in map(spans.__getitem__, rows):
            span.take_from(window.bytes_of(span.extent))
            meter.add(span.out.nbytes)
        if not window.finish():
            raise reader.damage(name, run.file, "its checksum does not match")

    return [functools.partial(read, each.file, each.offset, each.size, each.rows) for each in stretches]


def require_enclosure(reader: Reader, name: str, run: Extent) -> None:
    """Verifies all of a run that many tensors may lie in, and so reads it only for the first that asks."""
    if run not in reader.sound_enclosures:
        reader.sound_enclosures[run] = _Window(reader, name, run, range(run.size), 1).finish()
    if not reader.sound_enclosures[run]:
        raise reader.damage(name, run.file, "its checksum does not match")
