"""Reads ranges of raw bytes in few requests, into the host's memory or a device's, and verifies them.

`merge` plans the requests for every kind of read. `_transfer` carries out a plan for whole extents: small neighbours
share a request, and a large one is split over threads. The host and a device differ only in their `_Sink`.
"""

from __future__ import annotations

import functools
import itertools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from operator import call, itemgetter
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from filesystems.internal import Meter, as_bytes, parallel

from ..core.dtypes import Array
from ..formats.shared.blocks import running_crcs
from ..formats.shared.reader import Extent, Reader
from ..frameworks.base import DeviceSink

Task: TypeAlias = Callable[[], object]

DEVICE_BUFFER_BYTES = 16 << 20
_MOST_DEVICE_BUFFERS = 8
_PART_BYTES = 8 << 20
_BYTES_PER_BUFFER = 1024  # a scattered read has at most one buffer for this many of its bytes
_TINY_BYTES = 16 << 10


class Merged(NamedTuple):
    """Ranges that one request reads."""

    file: int
    offset: int
    size: int
    rows: list[int]  # their places in the list that was merged, in the order of their offsets
    gap_bytes: int  # how much of `size` lies between them


def merge(
    ranges: Sequence[Extent],
    most_bytes: int,
    widest_gap: int,
    *,
    may_overlap: bool = False,
    most_buffers: int = sys.maxsize,
) -> Iterator[Merged]:
    """Groups ranges into requests, in the order of files and offsets. An empty range is in none.

    A range joins the request before it if it starts at most `widest_gap` after that request's end, and does not make
    it grow beyond `most_bytes`. It never splits a range, so one that is longer than that makes a longer request.

    With `most_bytes=100` and `widest_gap=10`, the ranges 0-40, 45-90, 90-120 and 200-210 make the requests 0-90, 90-120
    and 200-210.

    Args:
        may_overlap: lets ranges that have bytes in common share a request.
        most_buffers: for a scattered read, which takes a buffer for each range and for each gap.
    """
    # In NumPy, so that many small tensors cost no loop in Python.
    files, starts, sizes = (np.fromiter(map(itemgetter(field), ranges), np.int64, len(ranges)) for field in range(3))
    rows = np.lexsort((starts, files))
    rows = rows[sizes[rows] > 0]
    if not len(rows):
        return
    files, starts, ends = files[rows], starts[rows], (starts + sizes)[rows]
    is_new_file = files[1:] != files[:-1]
    if may_overlap:  # a range may end before an earlier one does, and what counts is the farthest end so far
        for in_file in _between(is_new_file):
            np.maximum.accumulate(ends[in_file], out=ends[in_file])
    gaps = starts[1:] - ends[:-1]
    is_apart = is_new_file | (gaps > widest_gap)
    for neighbours in _between(is_apart if may_overlap else is_apart | (gaps < 0)):
        first = neighbours.start
        while first < neighbours.stop:
            start = int(starts[first])
            limit = max(start + most_bytes, int(ends[first]))
            count = min(int(ends[first : neighbours.stop].searchsorted(limit, "right")), most_buffers)
            gap_bytes = 0
            if count > 1 and gaps[first : first + count - 1].max() > 0:
                count = min(count, most_buffers // 2)
                gap_bytes = int(np.maximum(gaps[first : first + count - 1], 0).sum())
            size = int(ends[first + count - 1]) - start
            yield Merged(int(files[first]), start, size, rows[first : first + count].tolist(), gap_bytes)
            first += count


def _between(is_break: Array) -> Iterator[slice]:
    """The runs of items between breaks. `is_break[n]` tells whether there is one after item n."""
    edges = [0, *(is_break.nonzero()[0] + 1).tolist(), len(is_break) + 1]
    return map(slice, edges, edges[1:])


def read_exactly(reader: Reader, name: str, number: int, offset: int, buffers: Sequence[Any], size: int) -> None:
    """Fills consecutive buffers from the data file `number`. Gives DATA_LOSS for the tensor `name` if it is short."""
    if reader.file(number).read_scattered(offset, buffers, size) != size:
        raise reader.damage(name, number, "the file was truncated while it was being read")


def require_crc(reader: Reader, name: str, extent: Extent, found: int) -> None:
    """Gives DATA_LOSS if the extent has a CRC, and it is another."""
    if extent.crc is not None and found != extent.crc:
        raise reader.damage(name, extent.file, "its checksum does not match")


class _Sink(NamedTuple):
    """Where the bytes of a transfer go, and in what portions.

    `fetch(file, offset, size, rows, gap_bytes)` takes the bytes of one request there: whole extents, or a part of a
    single one. It gives the bytes of each in host memory, for the checksum, valid until this thread's next call.
    """

    fetch: Callable[[int, int, int, list[int], int], Sequence[Any]]
    request_bytes: int  # the most that `fetch` takes
    part_bytes: int  # how much one thread takes of an extent that is larger than that
    threads: int


def _transfer(
    reader: Reader,
    extents: Sequence[Extent],
    names: Sequence[str],
    requests: Sequence[Merged],
    sink: _Sink,
    verify: bool,
    meter: Meter,
) -> None:
    """Carries out the requests for whole extents, and checks their CRCs. `names` are those of their tensors."""

    def read_small(request: Merged) -> None:
        data = sink.fetch(*request)
        stored = [extents[row].crc for row in request.rows] if verify else []
        has_any_crc = stored.count(None) < len(stored)
        if has_any_crc and (found := list(map(reader.crc.update, data))) != stored:
            for row, crc in zip(request.rows, found, strict=True):
                require_crc(reader, names[row], extents[row], crc)
        meter.add(request.size - request.gap_bytes)

    def read_part(row: int, start: int) -> None:
        (file, offset, size, _), crc = extents[row], 0
        stop = min(start + sink.part_bytes, size)
        for at in range(start, stop, sink.request_bytes):
            [data] = sink.fetch(file, offset + at, min(sink.request_bytes, stop - at), [row], 0)
            if row in part_crcs:  # while the bytes are still in the processor's cache
                crc = part_crcs[row][start // sink.part_bytes] = reader.crc.update(data, crc)
            meter.add(len(data))

    tasks: list[Task] = []
    part_crcs: dict[int, list[int]] = {}  # of each large extent that is to be verified
    for request in requests:
        if request.size <= sink.request_bytes:
            tasks.append(functools.partial(read_small, request))
            continue
        [row], starts = request.rows, range(0, request.size, sink.part_bytes)
        tasks += [functools.partial(read_part, row, start) for start in starts]
        if verify and extents[row].crc is not None:
            part_crcs[row] = [0] * len(starts)
    parallel.for_each(call, tasks, sink.threads)
    for row, crcs in part_crcs.items():
        *_, whole = running_crcs(reader.crc, crcs, extents[row].size, sink.part_bytes)
        require_crc(reader, names[row], extents[row], whole)


def read_to_host(
    reader: Reader, extents: Sequence[Extent], names: Sequence[str], outs: Sequence[Array], verify: bool, meter: Meter
) -> None:
    """Reads each extent straight into a contiguous array, with no copy."""

    def fetch(file: int, offset: int, size: int, rows: list[int], gap_bytes: int) -> Sequence[Any]:
        wanted: list[Any] = list(map(outs.__getitem__, rows))
        if size < (first := extents[rows[0]]).size:  # a part of a large one
            wanted = [as_bytes(wanted[0])[offset - first.offset :][:size]]
        buffers = wanted
        if gap_bytes:
            pairs = itertools.pairwise([extents[row] for row in rows])
            gaps = [bytearray(later.offset - each.offset - each.size) for each, later in pairs]
            buffers = [wanted[0], *itertools.chain.from_iterable(zip(gaps, wanted[1:], strict=True))]
        read_exactly(reader, names[rows[0]], file, offset, buffers, size)
        return wanted

    store = reader.record
    most_buffers = store.request_bytes // _BYTES_PER_BUFFER
    requests = list(merge(extents, store.request_bytes, store.skip_bytes, most_buffers=most_buffers))
    # On a local disk, tiny tensors are all Python, where a second thread only fights for the interpreter.
    are_tiny = sum([each.size - each.gap_bytes for each in requests]) <= len(extents) * _TINY_BYTES
    threads = 1 if are_tiny and not store.location.is_remote else store.concurrency
    sink = _Sink(fetch, store.request_bytes, max(_PART_BYTES, store.request_bytes), threads)
    _transfer(reader, extents, names, requests, sink, verify, meter)


def read_to_device(
    reader: Reader,
    extents: Sequence[Extent],
    names: Sequence[str],
    outs: Sequence[DeviceSink],
    verify: bool,
    meter: Meter,
) -> None:
    """Reads each extent into a device's memory.

    Each thread has one host buffer that it uses again and again, so one thread's read overlaps another's copy.
    """

    def fetch(file: int, offset: int, size: int, rows: list[int], gap_bytes: int) -> Sequence[Any]:
        if not hasattr(this_thread, "buffer"):
            this_thread.buffer = outs[rows[0]].new_buffer(min(longest, DEVICE_BUFFER_BYTES))
        data, wanted = this_thread.buffer[:size], []
        read_exactly(reader, names[rows[0]], file, offset, [data], size)
        for row in rows:
            start = max(offset, extents[row].offset)
            wanted.append(data[start - offset :][: extents[row].size])
            outs[row].put(start - extents[row].offset, wanted[-1])
        return wanted

    requests = list(merge(extents, DEVICE_BUFFER_BYTES, reader.record.skip_bytes))
    this_thread, longest = threading.local(), max((each.size for each in requests), default=0)
    threads = min(max(reader.record.concurrency, 2), _MOST_DEVICE_BUFFERS)
    sink = _Sink(fetch, DEVICE_BUFFER_BYTES, DEVICE_BUFFER_BYTES, threads)
    _transfer(reader, extents, names, requests, sink, verify, meter)


class ExtentCursor:
    """Reads one extent from front to back, for a caller that has no room for all of it."""

    def __init__(self, reader: Reader, name: str, extent: Extent, verify: bool) -> None:
        self._reader, self._name, self._extent = reader, name, extent
        self._verify = verify and extent.crc is not None
        self._done = self._crc = 0

    def fill(self, out: Array) -> None:
        """Reads the next bytes into a contiguous array. Reading the last of them checks the CRC."""
        reader, extent, view = self._reader, self._extent, as_bytes(out)
        for start in range(0, len(view), reader.record.request_bytes):
            part = view[start : start + reader.record.request_bytes]
            read_exactly(reader, self._name, extent.file, extent.offset + self._done, [part], len(part))
            self._done += len(part)
            if self._verify:
                self._crc = reader.crc.update(part, self._crc)
        if self._verify and self._done == extent.size:
            require_crc(reader, self._name, extent, self._crc)
