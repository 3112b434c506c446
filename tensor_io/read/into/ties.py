"""Checks that targets of `into=` which share memory, as tied weights do, are stored with the same values."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from filesystems.internal import as_bytes

from ...core import casting
from ...core.dtypes import Array
from ...formats.shared import digests
from ...frameworks.numpy import byte_bounds
from .. import assembly
from ..catalog import Catalog
from ..destinations import Filling
from .outcome import Match, Misfit


def settled(found: Match) -> Match:
    """Checks the ties of a match. It reads tensors only where their checksums cannot tell.

    Of two fillings that share memory, the later is marked as tied. If it would undo the earlier, it is left out, and
    listed as mismatched.
    """
    pairs = sorted(_sharing(found.fillings))
    if not pairs:
        return found
    comparer, fillings, misfits = _Comparer(found.catalog), list(found.fillings), list(found.misfits)
    refused: set[int] = set()
    for first, second in pairs:
        one, other = fillings[first], fillings[second]
        fillings[second] = other._replace(is_tied=True)
        if refused.isdisjoint((first, second)) and not comparer.agree(one, other):
            refused.add(second)
            cause = f"{other.key!r} shares its memory with {one.key!r}, but is stored with other values"
            misfits.append((Misfit.MISMATCHED, cause))
    kept = tuple(filling for number, filling in enumerate(fillings) if number not in refused)
    return dataclasses.replace(found, fillings=kept, misfits=tuple(misfits))


class _Span(NamedTuple):
    """The addresses between which a target lies."""

    start: int
    stop: int
    number: int  # its place in the fillings
    memory: Array


def _sharing(fillings: Sequence[Filling]) -> Iterator[tuple[int, int]]:
    """The pairs that share memory, by their places in `fillings`, the earlier first.

    Those that are the very same memory are found by a dict, and those that only overlap by a sweep over addresses.
    """
    first_at: dict[Hashable, int] = {}
    spans = []
    for number, filling in enumerate(fillings):
        memory = filling.destination.memory
        bounds = (0, 0) if memory is None else byte_bounds(memory)
        home = filling.destination.home if memory is None else (bounds, memory.shape, memory.strides)
        if home is not None and first_at.setdefault(home, number) != number:
            yield first_at[home], number
        elif memory is not None and memory.size:
            spans.append(_Span(*bounds, number, memory))
    reaching: list[_Span] = []
    for span in sorted(spans, key=lambda span: span.start):
        reaching = [other for other in reaching if other.stop > span.start]
        for other in reaching:
            if np.shares_memory(other.memory, span.memory):  # columns of one array overlap in bounds alone
                yield min(other.number, span.number), max(other.number, span.number)
        reaching.append(span)


def _are_equal(first: Array, second: Array) -> bool:
    if first.dtype.hasobject:
        return bool(np.array_equal(first, second))
    one, other = (np.frombuffer(as_bytes(np.ascontiguousarray(each)), np.uint8) for each in (first, second))
    return bool(np.array_equal(one, other))  # by their bits, so that NaN equals itself


class _Comparer:
    """Compares what is stored for two targets, and changes neither."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        # A flat buffer is compared with each of its many views, and must not be read for each.
        self._read = functools.lru_cache(maxsize=2)(functools.partial(assembly.read_new, catalog.reader))

    def _values(self, filling: Filling) -> Array:
        values = self._read(filling.key, filling.destination.box, self._catalog.verify)
        return casting.cast(values, filling.stored.dtype, filling.cast_to, lambda: None) if filling.cast_to else values

    def agree(self, first: Filling, second: Filling) -> bool:
        """Whether filling the second would leave the first as it is stored."""
        one, other = first.destination.memory, second.destination.memory
        if one is not None and other is not None and one.__array_interface__ != other.__array_interface__:
            return self._agree_in_overlap(*sorted([(one, first), (other, second)], key=lambda pair: pair[0].nbytes))
        if first.destination.box == second.destination.box and (
            first.key == second.key or self._have_one_checksum(first, second)
        ):
            return True
        return _are_equal(self._values(first), self._values(second))

    def _have_one_checksum(self, first: Filling, second: Filling) -> bool:
        reader = self._catalog.reader
        one, other = (
            reader.extents[key].crc if key in reader.extents else digests.of_tensor(reader, key)
            for key in (first.key, second.key)
        )
        return one is not None and one == other and first.stored == second.stored

    def _agree_in_overlap(self, smaller: tuple[Array, Filling], larger: tuple[Array, Filling]) -> bool:
        """Lays the larger one's values out as its target is, and looks at them as the smaller target would."""
        (part, _), (whole, _) = smaller, larger
        edges = [*byte_bounds(part), *byte_bounds(whole)]
        part_values, whole_values = (
            self._values(filling).view(memory.dtype.newbyteorder("=")).astype(memory.dtype, copy=False)
            for memory, filling in (smaller, larger)
        )

        def twin(memory: Array, scratch: Any) -> Array:
            return np.ndarray(memory.shape, memory.dtype, scratch, memory.ctypes.data - min(edges), memory.strides)

        if whole.flags.c_contiguous and max(edges) - min(edges) == whole.nbytes:
            return _are_equal(part_values, twin(part, as_bytes(whole_values)))
        scratch = np.empty(max(edges) - min(edges), np.uint8)
        twin(part, scratch)[...] = part_values
        twin(whole, scratch)[...] = whole_values
        return _are_equal(part_values, twin(part, scratch))
