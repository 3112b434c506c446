"""Reads parts of a run that has one checksum. What it fetches and verifies is the stretch between two `Marks`."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from filesystems.internal import SILENT, Meter, as_bytes

from ..core.dtypes import Array
from ..formats.reader import Extent, Reader
from .extents import Span, Task

# Two neighbouring stretches may both fetch the block in which they meet, which this keeps to a small share.
_SHORTEST_SPLIT = 16 << 20
_LEAST_STEP = 4 << 20
_MOST_REQUESTS_AT_ONCE = 4  # of one stretch


class _Stretch(NamedTuple):
    run: Extent
    positions: range  # within the run
    spans: list[Span]  # in the order of their offsets


class _Window:
    """Moves through a stretch from front to back, in bounded memory, and checksums every byte that it passes."""

    def __init__(self, reader: Reader, name: str, stretch: _Stretch, requests_at_once: int) -> None:
        self._reader, self._name = reader, name
        self._run, self._positions, _ = stretch
        self._marks = reader.marks_of(self._run)
        step = max(_LEAST_STEP, requests_at_once * reader.record.request_bytes)
        self._step = step - step % self._marks.spacing
        self._data: Array = np.empty(0, np.uint8)
        self._end = self._positions.start  # of `_data`, within the run
        self._crcs = [self._marks.crc_at(self._end)]

    def _advance(self, keep_from: int) -> None:
        kept = self._data[len(self._data) - max(0, self._end - keep_from) :].copy()
        size = min(self._step, self._positions.stop - self._end)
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
        """Valid until the next call, whose extent must not begin earlier."""
        start = extent.offset - self._run.offset
        while self._end < start + extent.size:
            self._advance(keep_from=start)
        return self._data[len(self._data) - (self._end - start) :][: extent.size]

    def finish(self) -> bool:
        """Reads what is left, and tells whether all was sound."""
        while self._end < self._positions.stop:
            self._advance(keep_from=self._end)
        is_sound = self._crcs[-1] == self._marks.crc_at(self._end)
        if is_sound:
            self._marks.add(self._positions.start, self._crcs[1:])
        return is_sound


def _mismatch(reader: Reader, name: str, run: Extent) -> Exception:
    return reader.damage(name, run.file, "its checksum does not match")


def _read(reader: Reader, stretch: _Stretch, requests_at_once: int, meter: Meter) -> None:
    name = stretch.spans[0].name
    window = _Window(reader, name, stretch, requests_at_once)
    for extent, _, out, stored_as, strides in stretch.spans:
        out[...] = np.ndarray(out.shape, stored_as, window.bytes_of(extent), 0, strides)
        meter.add(out.nbytes)
    if not window.finish():
        raise _mismatch(reader, name, stretch.run)


def _stretches(reader: Reader, run: Extent, spans: Sequence[Span]) -> Iterator[_Stretch]:
    """Spans that need the same bytes share a stretch. A long one is split, so that threads can share the work."""
    marks, last = reader.marks_of(run), None
    for span in sorted(spans, key=lambda span: span.extent.offset):
        start = span.extent.offset - run.offset
        needed = marks.around(start, start + span.extent.size)
        if last and needed.start <= last.positions.stop and needed.start < last.positions.start + _SHORTEST_SPLIT:
            last.spans.append(span)
            last = last._replace(positions=range(last.positions.start, max(last.positions.stop, needed.stop)))
            continue
        if last:
            yield last
        last = _Stretch(run, needed, [span])
    if last:
        yield last


def _requests_for_each(reader: Reader, stretch_count: int) -> int:
    return max(1, min(reader.record.concurrency // stretch_count, _MOST_REQUESTS_AT_ONCE))


def verified_reads(reader: Reader, spans_by_run: Mapping[Extent, Sequence[Span]], meter: Meter = SILENT) -> list[Task]:
    """Tasks that fill the spans' arrays, and raise DATA_LOSS afterwards if those are not to be trusted."""
    stretches = [stretch for run, spans in spans_by_run.items() for stretch in _stretches(reader, run, spans)]
    return [
        functools.partial(_read, reader, stretch, _requests_for_each(reader, len(stretches)), meter)
        for stretch in stretches
    ]


def require_enclosure(reader: Reader, name: str, run: Extent) -> None:
    """Verifies all of a run that many tensors may lie in, and so reads it only for the first that asks."""
    if run not in reader.sound_enclosures:
        window = _Window(reader, name, _Stretch(run, range(run.size), []), _requests_for_each(reader, 1))
        reader.sound_enclosures[run] = window.finish()
    if not reader.sound_enclosures[run]:
        raise _mismatch(reader, name, run)
