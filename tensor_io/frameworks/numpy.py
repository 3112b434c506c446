"""Adapts NumPy's arrays and scalars."""

from __future__ import annotations

from collections.abc import Hashable
from operator import attrgetter
from typing import Any

import numpy as np

from filesystems.errors import InvalidArgumentError

from ..core import dtypes
from ..core.boxes import Shape
from ..core.dtypes import Array, DType
from ..core.kinds import Kind
from .base import Destination, Framework, Part, Target, as_numpy


def _describe_dtype(dtype: np.dtype[Any]) -> Any:
    return dtype.name if dtypes.of_numpy(dtype).from_ml_dtypes else np.lib.format.dtype_to_descr(dtype)


def _dtype_from(description: Any) -> Any:
    if isinstance(description, str) and description in dtypes.BY_NAME:
        return dtypes.named(description).numpy
    return np.lib.format.descr_to_dtype(description)


def _is_scalar_type(value: Any) -> bool:
    return (
        isinstance(value, type)
        and issubclass(value, np.generic)
        and value.__name__ in {*np.sctypeDict, *dtypes.BY_NAME}
    )


def byte_bounds(array: Array) -> tuple[int, int]:
    """Gives the address of an array's first byte, and the address after its last."""
    home: Any = getattr(np.lib, "array_utils", np)  # NumPy 2 moved the function
    bounds: tuple[int, int] = home.byte_bounds(array)
    return bounds


class NumpyAdapter(Framework):
    """Fills an array in place, unless it is read-only or broadcast. Those, and scalars, are replaced."""

    name = "numpy"
    kinds = (
        (lambda value: isinstance(value, np.dtype), Kind("numpy.dtype", _describe_dtype, _dtype_from)),
        (
            _is_scalar_type,
            Kind("numpy.type", lambda cls: _describe_dtype(np.dtype(cls)), lambda text: _dtype_from(text).type),
        ),
    )

    def describe(self, value: Any) -> tuple[DType, Shape]:
        if type(value) is not np.ndarray and (not isinstance(value, np.ndarray | np.generic) or hasattr(value, "mask")):
            raise InvalidArgumentError(f"is a {type(value).__name__}, which cannot be stored as one array")
        return dtypes.of_numpy(value.dtype), value.shape

    def parts(self, value: Any) -> list[Part]:
        return [Part(None, np.asarray(value))]

    def target(self, value: Any) -> Target:
        if isinstance(value, np.generic):
            scalar = np.empty((), value.dtype)
            return Target([Destination(None, scalar)], lambda: scalar[()])
        repeats_memory = any(size > 1 and not stride for size, stride in zip(value.shape, value.strides, strict=True))
        if not value.flags.writeable or (repeats_memory and value.size):
            return super().target(value)
        return Target([Destination(None, np.asarray(value))], lambda: value)

    def identity(self, value: Any) -> Hashable:
        is_memory = isinstance(value, np.ndarray) and value.flags.writeable and value.size
        return (value.ctypes.data, value.shape, value.strides, value.dtype) if is_memory else None

    def addresses(self, value: Any) -> tuple[range, range]:
        owner = value.base if isinstance(value.base, np.ndarray) else value
        return range(*byte_bounds(value)), range(*byte_bounds(owner))

    def twin(self, value: Any, dtype: DType) -> Any:
        return super().twin(value, dtype) if isinstance(value, np.generic) else np.empty(value.shape, dtype.numpy)

    def empty_all(self, shapes: list[Shape], types: list[DType]) -> list[Array]:
        return list(map(np.empty, shapes, map(attrgetter("storage"), types)))

    def wrap(self, array: Array, dtype: DType) -> Any:
        return as_numpy(array, dtype)

    def wrap_all(self, arrays: list[Array], types: list[DType]) -> list[Any]:
        return super().wrap_all(arrays, types) if any(dtype.from_ml_dtypes for dtype in set(types)) else arrays


ADAPTER = NumpyAdapter()
