"""Makes a first pass for `load(into=...)`, which finds what would fail before any target changes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from filesystems.internal import SILENT, Closing, Meter, Progress, Spool, as_bytes, reporting

from ...core import boxes, casting
from ...core.dtypes import Array
from ...core.tensors import BLOCK_BYTES
from ...formats.bundle.patch import PatchReader
from ...formats.shared.reader import Reader
from .. import destinations, streaming
from ..catalog import Catalog
from ..destinations import Filling

_FILES_SURE_TO_STAY_OPEN = 32  # a reader closes some if it has many


def _read_in_runs(catalog: Catalog, fillings: Sequence[Filling], take: destinations.Take, meter: Meter) -> None:
    """As `read_in_batches`, but a large tensor comes in several runs, in C order. Only a slice of one is held whole."""
    batched = []
    for each in fillings:
        # A stream always verifies, so it cannot serve `verify=False`.
        if each.nbytes > destinations.BATCH_BYTES and each.shape == each.stored.shape and catalog.verify:
            for run in streaming.stream(catalog.reader, each.key):
                meter.add(run.nbytes)
                take(each, destinations.in_destinations_type(catalog, each, run))
        else:
            batched.append(each)
    destinations.read_in_batches(catalog, batched, take, meter)


def may_not_fit(fillings: Sequence[Filling]) -> list[Filling]:
    """The fillings with a cast that some values would not survive."""
    return [each for each in fillings if each.cast_to and not casting.is_exact(each.stored.dtype, each.cast_to)]


def check(catalog: Catalog, fillings: Sequence[Filling]) -> None:
    """Reads and casts what these targets would get, and raises what filling them would. It changes none."""
    if fillings:
        destinations.require_readable(catalog, fillings)
        _read_in_runs(catalog, fillings, lambda filling, values: None, SILENT)


def may_vanish(reader: Reader) -> bool:
    """Whether a writer could take the files away between two passes. A local file that is open stays readable."""
    has_other_files = isinstance(reader, PatchReader)  # those of its chain, however many
    return reader.location.is_remote or has_other_files or len(reader.data_files) > _FILES_SURE_TO_STAY_OPEN


class _Kept(NamedTuple):
    filling: Filling
    start: int  # of its bytes in the spool
    strings: list[Array]  # the runs of a string tensor, which stay in memory


class LocalCopy(Closing):
    """What the targets will get, kept in memory or in a temporary file until the last of it has been verified."""

    def __init__(self) -> None:
        self._spool = Spool()
        self._kept: list[_Kept] = []

    def fetch(self, catalog: Catalog, fillings: Sequence[Filling], progress: Progress) -> None:
        """Reads, verifies and casts the values of these fillings, and keeps them. No target changes."""
        destinations.require_readable(catalog, fillings)
        with destinations.meter_for(catalog, fillings, progress) as meter:
            _read_in_runs(catalog, fillings, self._keep, meter)

    def _keep(self, filling: Filling, run: Array) -> None:
        if not self._kept or self._kept[-1].filling is not filling:
            self._kept.append(_Kept(filling, self._spool.size, []))
        if run.dtype.hasobject:
            self._kept[-1].strings.append(run.reshape(-1))
        else:
            with reporting("keep a verified tensor in", "the temporary directory ($TMPDIR)"):
                self._spool.add(as_bytes(np.ascontiguousarray(run)))

    def fill_targets(self) -> None:
        """Gives each target the values that `fetch` has kept for it."""
        for filling, start, strings in self._kept:
            dtype, shape, memory = filling.cast_to or filling.stored.dtype, filling.shape, filling.destination.memory
            if strings:
                destinations.put(filling, np.concatenate(strings).reshape(shape))
                continue
            out = filling.framework.empty(shape, dtype) if memory is None else memory
            for box in boxes.blocks(shape, dtype.itemsize, BLOCK_BYTES):
                stop = start + boxes.volume(box) * dtype.itemsize
                block = np.frombuffer(self._spool.read(start, stop), dtype.storage).reshape(boxes.shape_of(box))
                out[boxes.as_index(box)] = destinations.viewed_as(out, block)
                start = stop
            if memory is None:
                destinations.put(filling, out)

    def close(self) -> None:
        self._spool.clear()
