"""Makes and describes buffers and tensors, by the calls of tf_buffer.h and tf_tensor.h."""

from __future__ import annotations

import copy
import dataclasses
import math
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from filesystems.errors import InvalidArgumentError
from tensor_io.internal import ALIGNMENT, STRING, Array, DType, aligned_empty, as_numpy

from ..core.datatypes import TF_DataType, from_enum, to_enum
from ..core.values import Data, Owner, Value, strings
from .handles import Handle, delete, first, first_bytes, live, size_at
from .status import TF_Status, sets_status


@dataclasses.dataclass
class TF_Buffer(Handle):
    """Some bytes and their length. Any `data_deallocator(data, length)` runs when the buffer is deleted."""

    data: bytes | Any = None  # bytes from every call, and any buffer in one of the caller's own
    length: int = 0
    data_deallocator: Callable[[Any, int], object] | None = None

    def _release(self) -> None:
        data, length, deallocator = self.data, self.length, self.data_deallocator
        super()._release()
        if deallocator is not None:
            deallocator(data, length)


def TF_NewBuffer() -> TF_Buffer:
    """Makes an empty buffer."""
    return TF_Buffer()


def TF_NewBufferFromString(proto: Data | None, proto_len: int) -> TF_Buffer:
    """Makes a buffer with a copy of the first `proto_len` bytes."""
    return TF_Buffer(bytes(first_bytes(proto, proto_len)), proto_len)


def TF_GetBuffer(buffer: TF_Buffer) -> TF_Buffer:
    """Gives a copy of the struct, which shares its data."""
    return copy.copy(live(buffer, TF_Buffer))


def TF_DeleteBuffer(buffer: TF_Buffer | None) -> None:
    """Frees the buffer, and calls its deallocator if it has one."""
    delete(buffer, TF_Buffer)


class TF_Tensor(Handle):
    """An array in this process's memory, with a `TF_DataType`."""

    def __init__(self, value: Value, *, is_shared: bool = False) -> None:
        self._value = value
        self._is_shared = is_shared


def _shape(dims: Sequence[int] | None, num_dims: int) -> tuple[int, ...]:
    shape = tuple(map(operator.index, first(dims, num_dims, "dims")))
    if any(size < 0 for size in shape):
        raise InvalidArgumentError(f"the shape {list(shape)} has a negative size")
    return shape


def _loadable(number: int) -> DType:
    if not (dtype := from_enum(number)).has_values:
        raise InvalidArgumentError(f"a {dtype} tensor has no array form")
    return dtype


def _view(data: memoryview, dtype: DType, shape: tuple[int, ...]) -> Array:
    if len(data) < math.prod(shape) * dtype.itemsize:
        raise InvalidArgumentError(f"{len(data)} bytes are too few for {dtype}{list(shape)}")
    return np.frombuffer(data, dtype.storage, math.prod(shape)).reshape(shape)


def TF_NewTensor(
    dtype: int,
    dims: Sequence[int] | None,
    num_dims: int,
    data: Data | Sequence[str | bytes] | None,
    len: int,
    deallocator: Callable[[Any, int, Any], object] | None = None,
    deallocator_arg: Any = None,
) -> TF_Tensor:
    """Makes a tensor that shares the memory of `data`, any contiguous buffer. For strings, `data` is the strings and
    `len` is not used.

    `deallocator(data, len, deallocator_arg)` runs once: when no tensor, handle or DLPack consumer shares the memory
    any more, or at once if this call raises.
    """
    owner = Owner()
    finalizer = weakref.finalize(owner, deallocator or (lambda *_: None), data, len, deallocator_arg)
    try:
        kind, shape = _loadable(dtype), _shape(dims, num_dims)
        if kind is STRING:
            return TF_Tensor(Value(owner, kind, strings(np.asarray(data, object).ravel().tolist(), shape)))
        if isinstance(data, np.ndarray) and (
            not data.flags.c_contiguous or not data.dtype.isnative or data.dtype.hasobject
        ):
            raise InvalidArgumentError("the array must hold numbers, contiguous in C order and native-endian")
        return TF_Tensor(Value(owner, kind, _view(first_bytes(data, len), kind, shape)))
    except BaseException:
        finalizer()
        raise


def TF_AllocateTensor(dtype: int, dims: Sequence[int] | None, num_dims: int, len: int) -> TF_Tensor:
    """Makes a tensor with aligned memory of its own, filled with zeros or empty strings."""
    kind, shape = _loadable(dtype), _shape(dims, num_dims)
    if kind is not STRING and len < math.prod(shape) * kind.itemsize:
        raise InvalidArgumentError(f"{len} bytes are too few for {kind}{list(shape)}")
    array = aligned_empty(shape, kind)
    array.fill(b"" if kind is STRING else 0)
    return TF_Tensor(Value(None, kind, array))


def TF_DeleteTensor(tensor: TF_Tensor | None) -> None:
    """Frees the tensor. Its memory stays while anything else shares it."""
    delete(tensor, TF_Tensor)


def TF_TensorMaybeMove(tensor: TF_Tensor) -> TF_Tensor | None:
    """Gives the tensor if nothing else has ever shared its memory, and otherwise None."""
    value = live(tensor, TF_Tensor)._value
    return None if value.owner or tensor._is_shared else tensor


def TF_TensorType(tensor: TF_Tensor) -> TF_DataType:
    """Gives the tensor's element type."""
    return to_enum(live(tensor, TF_Tensor)._value.dtype)


def TF_NumDims(tensor: TF_Tensor) -> int:
    """Gives the tensor's rank."""
    return live(tensor, TF_Tensor)._value.array.ndim


def TF_Dim(tensor: TF_Tensor, dim_index: int) -> int:
    """Gives the size of one of the tensor's dimensions."""
    return size_at(live(tensor, TF_Tensor)._value.array.shape, dim_index)


def TF_TensorElementCount(tensor: TF_Tensor) -> int:
    """Gives the number of the tensor's elements."""
    return live(tensor, TF_Tensor)._value.array.size


def TF_TensorByteSize(tensor: TF_Tensor) -> int:
    """Gives the size of the tensor's data in bytes. For strings, that is the total of their lengths."""
    _, dtype, array = live(tensor, TF_Tensor)._value
    return sum(map(len, array.ravel().tolist())) if dtype is STRING else array.nbytes


def TF_TensorData(tensor: TF_Tensor) -> Array:
    """Gives a NumPy array, of the tensor's type and shape, over the tensor's own memory."""
    _, dtype, array = live(tensor, TF_Tensor)._value
    return as_numpy(array.view(), dtype)


def TF_TensorDefaultAlignment() -> int:
    """Gives the alignment, in bytes, of the memory that `TF_AllocateTensor` allocates."""
    return ALIGNMENT


def TF_TensorIsAligned(tensor: TF_Tensor) -> bool:
    """Tells whether the tensor's address is a multiple of the default alignment."""
    return live(tensor, TF_Tensor)._value.array.ctypes.data % ALIGNMENT == 0


def TF_SetShape(tensor: TF_Tensor, dims: Sequence[int] | None, num_dims: int) -> None:
    """Reshapes the tensor in place. The number of its elements must stay the same."""
    value, shape = live(tensor, TF_Tensor)._value, _shape(dims, num_dims)
    if math.prod(shape) != value.array.size:
        raise InvalidArgumentError(f"{value.array.size} elements cannot take the shape {list(shape)}")
    tensor._value = value._replace(array=value.array.reshape(shape))


@sets_status
def TF_TensorBitcastFrom(
    from_: TF_Tensor, type: int, to: TF_Tensor, new_dims: Sequence[int] | None, num_new_dims: int, status: TF_Status
) -> None:
    """Makes `to` a view of the bytes of `from_`, with a new type and shape of the same total size."""
    (owner, old, array), new, shape = live(from_, TF_Tensor)._value, _loadable(type), _shape(new_dims, num_new_dims)
    if STRING in (old, new) or array.nbytes != math.prod(shape) * new.itemsize:
        raise InvalidArgumentError(f"{old}{list(array.shape)} cannot be viewed as {new}{list(shape)}")
    live(to, TF_Tensor)._value = Value(owner, new, array.reshape(-1).view(new.storage).reshape(shape))
    from_._is_shared = to._is_shared = True
