"""Brings the targets of a load to their stored values without reading those, wherever that can be proved right.

A target may have the values already, or lack only the differences in some patches. The proof is by hashes:

- For a target that holds whole stored pieces, the result is computed aside, and must have the checkpoint's digests.
- One that holds a part of a piece, or is cast, has no digest in the checkpoint. Its own hash must be the one that it
  had when the last poll had filled it, and the differences must have their checksums.

Any target that fails is read whole, by the load. None changes until `apply`.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from filesystems.errors import DataLossError, InvalidArgumentError
from filesystems.internal import SILENT, parallel

from ...core import boxes, dtypes
from ...core.boxes import Box, Overlap
from ...core.dtypes import Array
from ...core.tensors import Tensor, chunks, copies_into, in_blocks, memory_threads
from ...formats.bundle import differences
from ...formats.bundle.differences import Changes
from ...formats.bundle.patch import Link, PatchReader, Stored
from ...formats.shared import digests
from ...formats.shared.reader import Reader
from ...read import assembly, destinations
from ...read.destinations import Filling
from ...read.ranges import read_to_host

_FEW_CHANGES = 40  # elements for each byte of their differences. Decoded, those take about 10 times their bytes


class Mark(NamedTuple):
    """What is remembered of a target that the checkpoint's digests cannot vouch for."""

    stored: object  # the digests of the tensor that it was filled from
    own: str  # its own hash then


class _Part(NamedTuple):
    """What a target has of one stored piece, and the differences that it lacks."""

    piece: Box
    overlap: Overlap
    differences: list[Stored]
    decoded: list[Iterable[Changes]]  # empty unless they are kept


@dataclasses.dataclass
class _Target:
    filling: Filling
    values: Any  # what it holds now, as a framework's `parts` gives it
    parts: list[_Part]

    @property
    def is_in_place(self) -> bool:
        """Whether `values` is the very memory that the load would fill."""
        memory = self.filling.destination.memory
        is_array = memory is not None and isinstance(self.values, np.ndarray)
        return is_array and self.values.__array_interface__ == memory.__array_interface__  # type: ignore[union-attr]


class CatchUp:
    """Patches the targets of one load of `reader`, in a model that the last poll has brought to version `held`.

    Attributes:
        marks: those for the next poll. They are complete after the load, and `finish`.
    """

    def __init__(self, reader: Reader, held: Link | None, marks: Mapping[Hashable, Mark]) -> None:
        self._reader, self._old_marks = reader, marks
        chain = reader.chain if isinstance(reader, PatchReader) else ()
        self._since = chain.index(held) + 1 if held in chain else None  # the first link that the model lacks
        self._data: dict[Stored, Array] = {}
        self._proved: list[_Target] = []
        self._to_mark: list[Filling] = []
        self.marks: dict[Hashable, Mark] = {}

    def leave_out_proved(self, fillings: Sequence[Filling]) -> list[Filling]:
        """Finds the targets that need no reading, and gives the others."""
        distinct = list(_without_repeats(fillings))
        targets = list(filter(None, map(self._target, distinct)))
        self._fetch(targets)
        # Only the caller's thread may fetch from a device.
        on_host = [each for each in targets if isinstance(each.values, np.ndarray)]
        on_host.sort(key=lambda each: -each.filling.nbytes)
        elsewhere = [each for each in targets if not isinstance(each.values, np.ndarray)]
        verdicts = [*parallel.mapped(self._is_proved, on_host, memory_threads()), *map(self._is_proved, elsewhere)]
        self._proved = list(itertools.compress([*on_host, *elsewhere], verdicts))
        proved = {id(each.filling) for each in self._proved}
        return [self._marking(each) for each in distinct if id(each) not in proved]

    # What a target lacks

    def _target(self, filling: Filling) -> _Target | None:
        """Finds what a target holds, and which differences it lacks. None if only reading can fill it.

        One that overlaps another is read, after that has been patched.
        """
        reader, key = self._reader, filling.key
        if filling.is_tied or not digests.of_tensor(reader, key) or (values := _values_of(filling)) is None:
            return None
        parts = [
            _Part(piece.box, overlap, [], [])
            for piece, overlap in assembly.overlapping(reader, key, filling.destination.box)
        ]
        if isinstance(reader, PatchReader) and self._since:
            for part in parts:
                whole, later = reader.history(key, part.piece, self._since)
                if whole or (later and filling.cast_to):
                    return None
                part.differences.extend(later)
        # So that the differences, which wait in memory, never take more than the model.
        if sum(each.extent.size for part in parts for each in part.differences) > filling.stored.nbytes:
            return None
        return _Target(filling, values, parts)

    def _fetch(self, targets: list[_Target]) -> None:
        """Reads the differences, in a few requests for each patch, and checks their checksums."""
        wanted: dict[Reader, dict[Stored, str]] = {}
        for target in targets:
            for stored in (each for part in target.parts for each in part.differences):
                wanted.setdefault(stored.reader, {})[stored] = target.filling.key

        def fetch(reader: Reader) -> None:
            for stored, name in {each.extent.file: (each, name) for each, name in wanted[reader].items()}.values():
                reader.require_present(name, stored.extent)
            outs = {stored: np.empty(stored.extent.size, np.uint8) for stored in wanted[reader]}
            extents, names = [stored.extent for stored in outs], list(wanted[reader].values())
            read_to_host(reader, extents, names, list(outs.values()), True, SILENT)
            self._data.update(outs)

        parallel.for_each(fetch, list(wanted), parallel.for_requests(self._reader.location))

    def _changes(self, target: _Target, part: _Part) -> list[Iterable[Changes]]:
        """Decodes a part's differences. A few changes are kept for `apply`; many would take too much memory."""
        if part.decoded:
            return part.decoded
        bits, count = differences.bits_type(target.filling.stored.dtype), boxes.volume(part.piece)
        found = [differences.decode(self._data[each], bits, count) for each in part.differences if bits]
        if sum(each.extent.size for each in part.differences) * _FEW_CHANGES > boxes.volume(part.overlap.in_box):
            return list(found)
        part.decoded.extend([list(each) for each in found])
        return part.decoded

    # The proof

    def _has_digests(self, filling: Filling) -> bool:
        """Whether the checkpoint's digests are those of this target's own bytes."""
        overlaps = assembly.overlapping(self._reader, filling.key, filling.destination.box)
        has_whole_pieces = all(boxes.volume(each.in_box) == boxes.volume(piece.box) for piece, each in overlaps)
        return has_whole_pieces and not filling.cast_to and digests.are_of_bytes(self._reader)

    def _is_proved(self, target: _Target) -> bool:
        """Whether the target will have the stored values once its differences are applied."""
        try:
            if self._has_digests(target.filling):
                return all(self._gives_digest(target, part) for part in target.parts)
            return self._is_as_marked(target)
        except DataLossError:  # reading the tensor names the damage
            return False

    def _gives_digest(self, target: _Target, part: _Part) -> bool:
        key, (dtype, shape, _) = target.filling.key, target.filling.stored
        runs = _runs(target, part.overlap.in_result)
        if part.differences and (bits := differences.bits_type(dtype)):
            runs = differences.applied(differences.in_blocks(runs, bits), self._changes(target, part))
        return digests.of_values(dtype, shape, runs) == digests.of_piece(self._reader, key, part.piece)

    def _is_as_marked(self, target: _Target) -> bool:
        filling = target.filling
        mark = self._old_marks.get(_mark_key(filling))
        if mark is None or not (self._since or mark.stored == digests.of_tensor(self._reader, filling.key)):
            return False
        for changes in (each for part in target.parts for each in self._changes(target, part)):
            for _ in changes:  # so that `apply` cannot fail
                pass
        return mark.own == _own_hash(filling, _runs(target, boxes.whole(filling.shape)))

    # The change

    def apply(self) -> None:
        """Changes the targets that were proved."""
        in_place = sorted((each for each in self._proved if each.is_in_place), key=lambda each: -each.filling.nbytes)
        parallel.for_each(self._apply, in_place, memory_threads())
        parallel.for_each(self._apply, [each for each in self._proved if not each.is_in_place], 1)

    def _apply(self, target: _Target) -> None:
        filling, destination = target.filling, target.filling.destination
        is_changed = any(part.differences for part in target.parts)
        # An immutable array has no `home`. It is made anew, and so needs its values even if they are the same.
        if not is_changed and (target.is_in_place or (destination.memory is None and destination.home is not None)):
            if not self._has_digests(filling):
                self._mark(filling, self._old_marks[_mark_key(filling)].own)
            return
        if target.is_in_place:
            values = target.values
        else:
            values = filling.framework.empty(filling.shape, filling.cast_to or filling.stored.dtype)
            for into, run in copies_into(values, _as_tensor(target, boxes.whole(filling.shape))):
                into[...] = run
        for part in target.parts:
            for changes in itertools.chain.from_iterable(self._changes(target, part)):
                _add(values, part, changes)
        if not self._has_digests(filling):
            self._mark_values(filling, values)
        if not target.is_in_place:
            destinations.put(filling, values)

    # Marks

    def _marking(self, filling: Filling) -> Filling:
        """For a target that the load will fill: the same, but so that its mark is made if it needs one."""
        if self._has_digests(filling) or not digests.of_tensor(self._reader, filling.key):
            return filling
        if filling.destination.memory is not None or (deliver := filling.destination.deliver) is None:
            self._to_mark.append(filling)
            return filling

        def mark_and_deliver(values: Array) -> None:
            self._mark_values(filling, values)
            deliver(values)

        return filling._replace(destination=filling.destination._replace(deliver=mark_and_deliver, sink=None))

    def _mark_values(self, filling: Filling, values: Array) -> None:
        self._mark(filling, _own_hash(filling, _runs(_Target(filling, values, []), boxes.whole(filling.shape))))

    def _mark(self, filling: Filling, own: str) -> None:
        self.marks[_mark_key(filling)] = Mark(digests.of_tensor(self._reader, filling.key), own)

    def finish(self) -> None:
        """Makes the marks of the targets that the load has filled in place."""
        in_memory = [(each, each.destination.memory) for each in self._to_mark if each.destination.memory is not None]
        parallel.for_each(lambda pair: self._mark_values(*pair), in_memory, memory_threads())


def _mark_key(filling: Filling) -> Hashable:
    return filling.key, filling.stored, filling.destination.box, filling.cast_to


def _without_repeats(fillings: Sequence[Filling]) -> Iterator[Filling]:
    """Of tied targets that are the very same memory, only the first. A difference must not be added twice."""
    seen: set[Hashable] = set()
    for each in fillings:
        memory = each.destination.memory
        home = (
            each.destination.home
            if memory is None
            else (memory.ctypes.data, memory.shape, memory.strides, memory.itemsize)
        )
        if not (each.is_tied and home in seen):
            yield each
        seen.add(home)


def _values_of(filling: Filling) -> Any:
    """What the template holds where this filling goes. None if it has no values, or has them in another byte order."""
    whole = boxes.whole(filling.stored.shape)
    try:
        parts = filling.framework.parts(filling.template)
    except InvalidArgumentError:  # it is only a description
        return None
    values = next((values for box, values in parts if (box or whole) == (filling.destination.box or whole)), None)
    return None if isinstance(values, np.ndarray) and not dtypes.is_native(values.dtype) else values


def _as_tensor(target: _Target, box: Box) -> Tensor:
    """A box of the target's present values, for `chunks`."""
    dtype, values, shape = target.filling.cast_to or target.filling.stored.dtype, target.values, boxes.shape_of(box)
    if isinstance(values, np.ndarray):
        return Tensor("", dtype, shape, 0, values[boxes.as_index(box)])
    return Tensor("", dtype, shape, 0, functools.partial(in_blocks, _Window(values, box), shape, dtype))


class _Window(NamedTuple):
    """A box of values that must be fetched."""

    values: Any
    box: Box

    def __getitem__(self, index: Any) -> Any:
        within = tuple(axis[part] for axis, part in zip(self.box, index, strict=False))
        return self.values[boxes.as_index(within)]


def _runs(target: _Target, box: Box) -> Iterator[Array]:
    return chunks(_as_tensor(target, box))


def _own_hash(filling: Filling, runs: Iterable[Array]) -> str:
    return digests.of_values(filling.stored.dtype, filling.shape, runs)


def _add(values: Array, part: _Part, changes: Changes) -> None:
    """Adds those of a block's changes that lie in the target."""
    block, positions, deltas = changes
    view = values[boxes.as_index(part.overlap.in_result)].view(deltas.dtype)
    shape, start = boxes.shape_of(part.piece), block * differences.BLOCK
    if view.shape == shape and view.flags.c_contiguous:
        view.reshape(-1)[start:][positions] += deltas
        return
    indices = [
        at - axis.start
        for at, axis in zip(np.unravel_index(positions + start, shape), part.overlap.in_box, strict=True)
    ]
    is_inside = np.logical_and.reduce([(at >= 0) & (at < size) for at, size in zip(indices, view.shape, strict=True)])
    view[tuple(at[is_inside] for at in indices)] += deltas[is_inside]
