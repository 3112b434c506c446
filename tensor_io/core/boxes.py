"""Computes with parts of arrays. A box has one `range` for each axis; a selection is a box that may have steps."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import secrets
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias

from filesystems.errors import InvalidArgumentError, OutOfRangeError

Shape: TypeAlias = tuple[int, ...]
Box: TypeAlias = tuple[range, ...]
Cut: TypeAlias = tuple[tuple[int, int], ...]  # a box as TensorFlow stores it: (start, length), where -1 is a whole axis

_PRIME = 2**61 - 1


class IndexOutOfRangeError(OutOfRangeError, IndexError):
    """An index lies outside a tensor. It is also an `IndexError`, as NumPy's is."""


class Overlap(NamedTuple):
    """The elements that a selection and a box share, as each of the two addresses them."""

    in_result: Box  # as positions in what the selection gives
    in_box: Box  # as a selection within the box


def whole(shape: Shape) -> Box:
    """Gives the box that covers all of a shape."""
    return tuple(map(range, shape))


def shape_of(box: Box) -> Shape:
    """The shape of an array that holds just this box."""
    return tuple(map(len, box))


def volume(box: Box) -> int:
    """Counts the elements in a box."""
    return math.prod(map(len, box))


def from_cut(cut: Cut, shape: Shape) -> Box | None:
    """Converts a cut to a box. None if the cut does not lie within the shape."""
    if len(cut) != len(shape):
        return None
    box = tuple(range(size) if n == -1 else range(at, at + n) for (at, n), size in zip(cut, shape, strict=True))
    return box if all(0 <= axis.start <= axis.stop <= size for axis, size in zip(box, shape, strict=True)) else None


def to_cut(box: Box, shape: Shape) -> Cut:
    """Converts a box to a cut, in which a whole axis is (0, -1)."""
    return tuple(
        (0, -1) if len(axis) == size else (axis.start, len(axis)) for axis, size in zip(box, shape, strict=True)
    )


def as_index(box: Box) -> Any:
    """Converts a box to a NumPy index. The ellipsis keeps a 0-d array an array."""
    return (*(slice(axis.start, axis.stop, axis.step) for axis in box), ...)


def overlap(selection: Box, box: Box) -> Overlap | None:
    """Finds the elements of a selection that lie in a box; None if there are none."""
    in_result, in_box = [], []
    for wanted, held in zip(selection, box, strict=True):
        first = max(0, -((wanted.start - held.start) // wanted.step))
        stop = min(len(wanted), -((wanted.start - held.stop) // wanted.step))
        if first >= stop:
            return None
        in_result.append(range(first, stop))
        in_box.append(range(wanted[first] - held.start, wanted[stop - 1] - held.start + 1, wanted.step))
    return Overlap(tuple(in_result), tuple(in_box))


def blocks(shape: Shape, itemsize: int, most_bytes: int) -> Iterator[Box]:
    """Cuts an array into boxes of bounded size, which follow each other in C order."""
    if 0 in shape:
        return
    axis, size = len(shape), max(itemsize, 1)
    while axis and size * shape[axis - 1] <= most_bytes:
        axis -= 1
        size *= shape[axis]
    if not axis:
        yield whole(shape)
        return
    step, length = max(1, most_bytes // size), shape[axis - 1]
    for outer in itertools.product(*whole(shape[: axis - 1])):
        for start in range(0, length, step):
            yield (*(range(i, i + 1) for i in outer), range(start, min(start + step, length)), *whole(shape[axis:]))


def between(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """Yields the few boxes that hold the elements from one position in C order up to another, in that order."""
    if not shape and start < stop:
        yield ()
    row = math.prod(shape[1:])
    while shape and start < stop:
        index, skipped = divmod(start, row)
        if not skipped and (rows := (stop - start) // row):
            yield (range(index, index + rows), *whole(shape[1:]))
            start += rows * row
        else:
            taken = min(row - skipped, stop - start)
            yield from ((range(index, index + 1), *box) for box in between(shape[1:], skipped, skipped + taken))
            start += taken


def tiles(parts: Iterable[Box], shape: Shape) -> bool:
    """Whether the boxes cover every element exactly once, in time linear in their number.

    Give each index of each axis a random weight, and each element the product of its indices' weights. A box then
    weighs the product of its axes' sums, and the parts add up to the whole only if they tile it, or by a chance of
    rank in 2**61. Only the running sums at box edges need drawing.
    """
    running_sum = functools.cache(lambda axis, edge: secrets.randbelow(_PRIME))

    def weight(box: Box) -> int:
        return math.prod(running_sum(n, axis.stop) - running_sum(n, axis.start) for n, axis in enumerate(box))

    return (sum(map(weight, parts)) - weight(whole(shape))) % _PRIME == 0


def select(index: Any, shape: Shape) -> tuple[Box, Any]:
    """Resolves a basic NumPy index into the selection to read, and the index that makes the result of what was read."""
    items = list(index) if isinstance(index, tuple) else [index]
    if not any(item is ... for item in items):
        items.append(...)
    spare = len(shape) - sum(item is not None and item is not ... for item in items)
    if spare < 0:
        raise IndexOutOfRangeError(f"the index has too many axes for shape {shape}")
    at = next(position for position, item in enumerate(items) if item is ...)
    items[at : at + 1] = [slice(None)] * spare
    selection: list[range] = []
    finish: list[Any] = []
    for item in items:
        if item is None:
            finish.append(None)
            continue
        try:
            if isinstance(item, bool):
                raise TypeError
            picked = range(shape[len(selection)])[item if isinstance(item, slice) else operator.index(item)]
        except IndexError:
            raise IndexOutOfRangeError(f"index {item} is outside axis {len(selection)} of shape {shape}") from None
        except (TypeError, ValueError):
            raise InvalidArgumentError(f"an index is made of integers, slices, ... and None, not {item!r}") from None
        if isinstance(picked, int):
            selection.append(range(picked, picked + 1))
            finish.append(0)
        else:
            selection.append(picked if picked.step > 0 else picked[::-1])
            finish.append(slice(None, None, 1 if picked.step > 0 else -1))
    return tuple(selection), (*finish, ...)
