"""Reads stored tensors to their destinations: in place, straight into a device, or through new arrays."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeAlias

from filesystems.errors import InvalidArgumentError
from filesystems.internal import Meter, Progress, reporting

from ..core import boxes, casting
from ..core.boxes import Shape
from ..core.dtypes import Array, DType
from ..formats.shared.reader import Spec
from ..frameworks.base import Destination, Framework
from . import assembly
from .assembly import Request
from .catalog import Catalog
from .ranges import read_to_device

BATCH_BYTES = 32 << 20


class Filling(NamedTuple):
    """A stored tensor, and where it goes."""

    key: str
    stored: Spec
    framework: Framework
    destination: Destination
    cast_to: DType | None = None
    is_tied: bool = False  # its destination shares memory with that of an earlier filling
    template: Any = None  # the array of `into` that it is for

    @property
    def shape(self) -> Shape:
        """Of the part that the destination takes."""
        return self.stored.shape if self.destination.box is None else boxes.shape_of(self.destination.box)

    @property
    def nbytes(self) -> int:
        """Of that part, in the stored type."""
        return math.prod(self.shape) * self.stored.dtype.itemsize


Take: TypeAlias = Callable[[Filling, Array], object]  # is given a filling's values, in the type of its destination


def fill_destinations(catalog: Catalog, fillings: Sequence[Filling], progress: Progress) -> None:
    """Fills each destination by the cheapest way that it allows. After DATA_LOSS their contents are undefined."""
    reader = catalog.reader
    require_readable(catalog, fillings)
    in_place: list[Request] = []
    tied_in_place: list[Request] = []
    to_device: list[Filling] = []
    through_arrays: list[Filling] = []
    for each in fillings:
        key, stored, _, destination, cast_to, is_tied, _ = each
        if cast_to:
            through_arrays.append(each)
        elif destination.memory is not None:
            (tied_in_place if is_tied else in_place).append(Request(key, destination.box, destination.memory))
        elif destination.sink and not is_tied and key in reader.extents and each.shape == stored.shape:
            to_device.append(each)
        else:
            through_arrays.append(each)
    with meter_for(catalog, fillings, progress) as meter:
        assembly.fill(reader, in_place, catalog.verify, meter)
        for request in tied_in_place:  # one at a time, or one thread would checksum what another is writing
            assembly.fill(reader, [request], catalog.verify, meter)
        if keys := [each.key for each in to_device]:
            sinks = [each.destination.sink for each in to_device if each.destination.sink]
            read_to_device(reader, [reader.extents[key] for key in keys], keys, sinks, catalog.verify, meter)
        read_in_batches(catalog, through_arrays, put, meter)


def require_readable(catalog: Catalog, fillings: Iterable[Filling]) -> None:
    """Refuses fillings whose tensors are known to be unreadable, before any destination changes."""
    assembly.require_readable(catalog.reader, [(each.key, each.destination.box) for each in fillings])


def meter_for(catalog: Catalog, fillings: Iterable[Filling], progress: Progress) -> Meter:
    """Makes the progress meter for reading these fillings."""
    total = sum(each.nbytes for each in fillings) if progress else 0
    return Meter(progress, total, f"loading {catalog.reader.location.name}")


def read_in_batches(catalog: Catalog, fillings: Sequence[Filling], take: Take, meter: Meter) -> None:
    """Reads each filling into a new array for `take`. Small ones are fetched together, and one batch is held at a time.

    Call `require_readable` first.
    """
    batch: collections.deque[Request] = collections.deque()
    first = batch_bytes = 0
    for stop, each in enumerate(fillings, 1):
        batch.append(Request(each.key, each.destination.box, each.framework.empty(each.shape, each.stored.dtype)))
        batch_bytes += batch[-1].out.nbytes
        if batch_bytes >= BATCH_BYTES or stop == len(fillings):
            assembly.fill(catalog.reader, batch, catalog.verify, meter)
            for filling in fillings[first:stop]:  # no name holds an array, so each is freed once it has been taken
                take(filling, in_destinations_type(catalog, filling, batch.popleft().out))
            first, batch_bytes = stop, 0


def in_destinations_type(catalog: Catalog, filling: Filling, values: Array) -> Array:
    """Casts stored values, if the filling asks for that. Gives INVALID_ARGUMENT for one that the type cannot hold."""
    if (new := filling.cast_to) is None:
        return values
    key, (old, shape, _) = filling.key, filling.stored
    advice = "give it a target of a wider type"
    with reporting("load", catalog.path):
        if values.shape == shape and casting.rounds_count(key, values, old, new):
            raise InvalidArgumentError(f"tensor {key!r} is a count, which {new} would round: {advice}")
        return casting.checked_cast(key, values, old, new, advice)


def put(filling: Filling, values: Array) -> None:
    """Gives a destination all its values, which are of its storage type."""
    destination = filling.destination
    if destination.memory is not None:
        destination.memory[...] = viewed_as(destination.memory, values)
    elif destination.deliver:
        destination.deliver(values)


def viewed_as(memory: Array, values: Array) -> Array:
    """Values of a storage type, as the type of the array that they are to be assigned to."""
    return values if values.dtype.hasobject else values.view(memory.dtype.newbyteorder("="))
