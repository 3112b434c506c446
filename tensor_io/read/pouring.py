"""Reads tensors into a device's memory through a few reused host buffers.

Each thread reads into its buffer, checksums it and copies it on, so the three overlap between threads.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from filesystems.internal import Meter, parallel

from ..formats.reader import Reader
from ..frameworks.base import Spout
from .extents import read_exactly, require_crc

BUFFER_BYTES = 16 << 20
_MOST_BUFFERS = 8


class _Portion(NamedTuple):
    tensor: int  # its place among those asked for
    start: int  # within that tensor
    offset: int  # in the file
    size: int


class _Bufferful(NamedTuple):
    file: int
    portions: list[_Portion]

    @property
    def size(self) -> int:
        return self.portions[-1].offset + self.portions[-1].size - self.portions[0].offset


def _bufferfuls(reader: Reader, names: Sequence[str]) -> Iterator[_Bufferful]:
    """Large tensors are cut, and small neighbours share one."""
    extents, last = [reader.extents[name] for name in names], None
    for tensor in sorted(range(len(names)), key=lambda number: extents[number][:2]):
        file, offset, size, _ = extents[tensor]
        for start in range(0, size, BUFFER_BYTES):
            portion = _Portion(tensor, start, offset + start, min(BUFFER_BYTES, size - start))
            if last and last.file == file:
                gap = portion.offset - last.portions[0].offset - last.size
                if 0 <= gap <= reader.record.skip_bytes and last.size + gap + portion.size <= BUFFER_BYTES:
                    last.portions.append(portion)
                    continue
            if last:
                yield last
            last = _Bufferful(file, [portion])
    if last:
        yield last


def pour(reader: Reader, names: Sequence[str], spouts: Sequence[Spout], verify: bool, meter: Meter) -> None:
    """For tensors that are each one extent. Call `require_readable` first."""
    bufferfuls, own = list(_bufferfuls(reader, names)), threading.local()
    largest = max((each.size for each in bufferfuls), default=0)
    found: dict[_Portion, int] = {}

    def work(bufferful: _Bufferful) -> None:
        first = bufferful.portions[0]
        if not hasattr(own, "buffer"):
            own.buffer = spouts[first.tensor].new_buffer(largest)
        data = own.buffer[: bufferful.size]
        read_exactly(reader, names[first.tensor], bufferful.file, first.offset, [data], len(data))
        for portion in bufferful.portions:
            part = data[portion.offset - first.offset :][: portion.size]
            if verify and reader.extents[names[portion.tensor]].crc is not None:
                found[portion] = reader.crc.update(part)
            spouts[portion.tensor].put(portion.start, part)
            meter.add(portion.size)

    parallel.for_each(work, bufferfuls, min(max(reader.record.concurrency, 2), _MOST_BUFFERS))
    crcs: dict[int, int] = {}
    for portion, crc in sorted(found.items()):
        crcs[portion.tensor] = reader.crc.join(crcs[portion.tensor], crc, portion.size) if portion.start else crc
    for tensor, crc in crcs.items():
        require_crc(reader, names[tensor], reader.extents[names[tensor]], crc)
