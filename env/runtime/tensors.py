"""Defines the tensors that operations take and give. Tracing and custom devices add kinds of their own."""

from __future__ import annotations

import functools
import itertools
from typing import Any, TypeAlias

import numpy as np

from filesystems.errors import InvalidArgumentError
from tensor_io.internal import Array

from ..core.datatypes import TF_DataType, from_enum, to_enum
from ..core.values import Owner, Value, value_of

Shape: TypeAlias = tuple[int, ...] | None  # -1 for a size that is unknown, and None if even the rank is

HOST = "/job:localhost/replica:0/task:0/device:CPU:0"
RESOURCE = TF_DataType.TF_RESOURCE
ANONYMOUS = b"cd2c89b7-88b7-44c8-ad83-06c2a9158347"  # TensorFlow's shared_name for a variable that is not shared
_ids = itertools.count()


class Tensor:
    """The base of all the runtime's tensors. A tape knows it by its `id`, and so need not keep it alive."""

    __slots__ = ("device", "dtype", "id")
    shape: Shape
    constant: Array | None = None  # its values, if they are known without running anything

    def __init__(self, dtype: TF_DataType, device: str) -> None:
        self.dtype, self.device, self.id = dtype, device, next(_ids)


class Dense(Tensor):
    """A tensor whose values are in an array, which no kernel changes. A resource's has one item: its variable."""

    __slots__ = ("array", "owner", "shape")  # dropped in this order, so a deallocator finds its buffer not exported
    shape: tuple[int, ...]

    def __init__(self, array: Array, dtype: TF_DataType, device: str = HOST, owner: Owner | None = None) -> None:
        self.dtype, self.device, self.id = dtype, device, next(_ids)
        self.array, self.owner, self.shape = array, owner, array.shape

    @property
    def constant(self) -> Array:  # type: ignore[override]
        return self.array

    @classmethod
    def of_value(cls, value: Value, device: str = HOST) -> Dense:
        """Makes a tensor over the memory of a `Value`."""
        dtype = to_enum(value.dtype)
        array = value.array.view(numpy_type(dtype)) if value.dtype.from_ml_dtypes else value.array
        return cls(array, dtype, device, value.owner)

    @classmethod
    def of(cls, values: Any, dtype: TF_DataType | None = None) -> Dense:
        """Makes a tensor from anything that NumPy takes for an array."""
        return cls.of_value(value_of(values)) if dtype is None else cls(np.asarray(values, numpy_type(dtype)), dtype)

    def as_value(self) -> Value:
        """Gives the tensor as a contiguous `Value`. It refuses a type that has no array form."""
        if not (dtype := from_enum(self.dtype)).has_values:
            raise InvalidArgumentError(f"a {dtype} tensor has no array form")
        return Value(self.owner, dtype, np.asarray(self.array, order="C").view(dtype.storage))


@functools.cache
def numpy_type(dtype: TF_DataType) -> np.dtype[Any]:
    """Gives the NumPy type for a TensorFlow type.

    One that the installed ml_dtypes lacks is held as opaque bytes, which can be moved but not computed with.
    """
    if (stored := from_enum(dtype)).needs_upgrade:
        return np.dtype((np.void, stored.itemsize))
    return stored.numpy if stored.has_values else np.dtype(object)


def name_of(dtype: int) -> str:
    """Gives a type's name, such as "float32"."""
    return from_enum(dtype).name


def types_named(*names: str) -> frozenset[TF_DataType]:
    """Gives the types that have these names."""
    return frozenset(each for each in TF_DataType if name_of(each) in names)


FLOATS = types_named("bfloat16", "float16", "float32", "float64")
COMPLEX = types_named("complex64", "complex128")
SIGNED = types_named("int8", "int16", "int32", "int64")
UNSIGNED = types_named("uint8", "uint16", "uint32", "uint64")
INDICES = types_named("int32", "int64")
NUMBERS = FLOATS | COMPLEX | SIGNED | UNSIGNED
