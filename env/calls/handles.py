"""Defines the base of all handles, and checks the arguments for which C's behaviour would be undefined."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, TypeVar

from filesystems.errors import FailedPreconditionError, InvalidArgumentError

from ..core.values import as_buffer

H = TypeVar("H", bound="Handle")
T = TypeVar("T")


class Handle:
    """What stands for a C pointer to an opaque struct. A subclass frees what it holds in `_release`."""

    _deleted = False

    def _release(self) -> None:
        self.__dict__.clear()


def live(handle: object, kind: type[H], role: str = "the handle") -> H:
    """Gives the handle, once it is known to be of this kind and not deleted. `role` names it in an error."""
    if not isinstance(handle, kind):
        raise InvalidArgumentError(f"{role} must be a {kind.__name__}, not {type(handle).__name__}")
    if handle._deleted:
        raise FailedPreconditionError(f"the {kind.__name__} has been closed or deleted")
    return handle


def delete(handle: object, kind: type[Handle]) -> None:
    """Releases a handle, and marks it as deleted even if that fails. None is ignored, as C ignores NULL."""
    if handle is not None:
        checked = live(handle, kind)
        try:
            checked._release()
        finally:
            checked._deleted = True


def first(items: Sequence[T] | None, count: int, what: str) -> Sequence[T]:
    """Gives the first `count` items, as a C caller's pointer and length would mean.

    It refuses a count beyond the end.
    """
    items = () if items is None else items
    if not 0 <= operator.index(count) <= len(items):
        raise InvalidArgumentError(f"the length {count} is outside the {len(items)} of {what}")
    return items[:count]


def first_bytes(data: Any, length: int) -> memoryview:
    """Gives a view of the first `length` bytes of a buffer or a str. None stands for no bytes."""
    view = as_buffer(b"" if data is None else data)
    return view[: len(first(view, length, "the data"))]


def size_at(shape: Sequence[int] | None, index: int) -> int:
    """Gives the size of one dimension, or -1 if the rank is unknown."""
    if shape is not None and not 0 <= index < len(shape):
        raise InvalidArgumentError(f"a tensor of rank {len(shape)} has no dimension {index}")
    return -1 if shape is None else shape[index]


def partial_shape(sizes: Sequence[int] | None) -> tuple[int, ...] | None:
    """Checks a shape that has -1 for each unknown size, and gives it as a tuple. None is an unknown rank."""
    shape = None if sizes is None else tuple(map(operator.index, sizes))
    if shape and min(shape) < -1:
        raise InvalidArgumentError(f"the shape {list(shape)} has a size below -1")
    return shape


def require_functions(**functions: object) -> None:
    """Refuses any of the arguments that cannot be called, by its keyword."""
    for name, each in functions.items():
        if not callable(each):
            raise InvalidArgumentError(f"{name} must be a function, not {type(each).__name__}")
