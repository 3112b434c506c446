"""Holds a tensor's values as a NumPy array with its TensorFlow type, and converts callers' text and buffers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np

from filesystems.errors import InvalidArgumentError
from filesystems.internal import as_bytes
from tensor_io.internal import STRING, Array, DType, dtypes

from .datatypes import to_enum


class _HasBuffer(Protocol):
    def __buffer__(self, flags: int, /) -> memoryview: ...


# What stands for C's `void *` and `const void *`. NumPy's types declare their buffers only from Python 3.12 on.
Memory: TypeAlias = _HasBuffer | Array | np.generic
Data: TypeAlias = Memory | str


class Owner:
    """Whatever shares a tensor's memory holds this. When the last lets go, the deallocator runs."""


class Value(NamedTuple):
    """A tensor's array and type, and the owner that keeps a caller's memory alive."""

    # A tuple drops its items last first, so the deallocator finds the caller's buffer no longer exported.
    owner: Owner | None
    dtype: DType
    array: Array  # contiguous, of the storage type


def value_of(array: Any) -> Value:
    """Gives the value for anything that NumPy takes as an array. It shares contiguous, native-endian numbers."""
    array = np.asarray(array, object if isinstance(array, bytes | str) else None)
    if array.dtype.kind in "OSUT":
        return Value(None, STRING, strings(array.ravel().tolist(), array.shape))
    dtype = dtypes.of_numpy(array.dtype)
    to_enum(dtype)  # which refuses a type that TensorFlow lacks
    return Value(None, dtype, np.asarray(array, array.dtype.newbyteorder("="), order="C").view(dtype.storage))


def as_str(text: Any) -> str:
    """Gives a str or bytes argument as a str. Bytes that are not UTF-8 survive, as surrogates."""
    if not isinstance(text, str | bytes):
        raise InvalidArgumentError(f"expected str or bytes, not {type(text).__name__}")
    return text if isinstance(text, str) else text.decode("utf-8", "surrogateescape")


def as_buffer(data: Any) -> memoryview:
    """Gives a view of a buffer's bytes, or of a str in UTF-8."""
    return as_bytes(data.encode("utf-8", "surrogateescape") if isinstance(data, str) else data)


def strings(items: Sequence[Any], shape: tuple[int, ...]) -> Array:
    """Makes the array of a string tensor: objects of type bytes, in this shape."""
    if len(items) != math.prod(shape) or not all(isinstance(item, bytes | str) for item in items):
        raise InvalidArgumentError(f"a string tensor of shape {list(shape)} needs {math.prod(shape)} str or bytes")
    array = np.empty(len(items), object)
    array[:] = [item if type(item) is bytes else bytes(as_buffer(item)) for item in items]
    return array.reshape(shape)
